"""Dumps and restores a container's processes with CRIU, as root or as an ordinary user.

CRIU is left only the processes. It runs inside the container's mount, network and UTS namespaces, so it does not dump
those, which would need root. The launcher makes them again for a copy, and stores the tmpfs files itself.

A container's files are the policy's, so CRIU must load no library or setting from them. It therefore starts on the
node's root directory, and is moved to the container's while it waits for an answer to one of its notifications.
"""
