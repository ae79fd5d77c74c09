"""The node daemon: one process for each session, which owns the session's mounts, scratch folder and containers.

The daemon runs in a user namespace, where an ordinary user can mount overlays and read every container's files. It
removes the whole session when its standard input closes, which also happens when the engine is killed with SIGKILL.

The daemon imports only the standard library, so that it starts quickly. That rule also binds every module that defines
a request or a `Supervisor`, because the daemon imports such a module when a request first names it.
"""
