"""The fork server: a small process that forks a child for each piece of work that needs namespaces of its own.

The node daemon cannot do such work, because `setns` and `unshare` need a process with one thread. Forking a small
process that has loaded everything is also far quicker than starting a program.
"""
