"""The engine's own launcher. It makes a container's namespaces from an OCI spec, and calls no container runtime.

`launcher.py` runs in the engine, `supervisor.py` in the node daemon, and `starting.py` in a forked process.
"""
