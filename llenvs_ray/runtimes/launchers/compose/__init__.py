"""Compose tasks on the native launcher: one container for each service, with a network and volumes that they share.

`project.py` and `startup.py` run in the engine, and the other modules in the node daemon.
"""
