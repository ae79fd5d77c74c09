"""Lets CRIU dump System V shared memory without root, as PostgreSQL needs. This runs in a child of the fork server.

CRIU attaches a segment and reads it from its own memory. But it first follows the segment's link in `map_files`, which
only the node's own root may do, to learn whether it has huge pages or holes. An `Interceptor` turns that path into
/dev/null. CRIU then finds neither, and stores every page.
"""

import os
from contextlib import suppress

from llenvs_ray.runtimes.criu.interception import PathCall
from llenvs_ray.runtimes.linux import kernel

_LINKS = (b"/proc/self/map_files/", b"map_files/")


def is_in_use() -> bool:
    """Whether this process's IPC namespace holds any object. Each list has a line of headings."""
    with suppress(FileNotFoundError):
        return any(kernel.read_file(f"/proc/sysvipc/{kind}").count("\n") > 1 for kind in ("shm", "sem", "msg"))
    return False


def redirect_link(call: PathCall) -> None:
    if call.path_start.startswith(_LINKS):
        # Only the child of CRIU's that stores the segments enters the container's IPC namespace.
        theirs, containers = (os.stat(f"{who}/ns/ipc", dir_fd=call.node_proc) for who in (call.pid, "self"))
        if os.path.samestat(theirs, containers):
            call.replace_path(b"/dev/null")
