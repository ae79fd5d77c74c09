"""Launchers: the ways to start a container's processes on a root filesystem that the node daemon makes.

To add one, write a module with a `base.Launcher` and a `daemon.supervisor.Supervisor`, and give it a line in
`registry.RUNTIMES`. `gvisor/launcher.py` is an example. The daemon imports the module to run the supervisor, so the
module must import third-party packages only inside the launcher's methods.
"""
