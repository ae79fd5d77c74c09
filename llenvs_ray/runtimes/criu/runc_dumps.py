"""Reads the dumps that runc had CRIU take in format 1, which include the container's namespaces and cgroups.

Such a dump is turned into one of the processes alone, as it is unpacked.
"""

import os
from pathlib import Path
from typing import Any

from llenvs_ray.runtimes.criu import fields, images


def container_record(folder: Path) -> dict[str, Any]:
    """Return the record that a dump of today has in a file. CRIU itself archived the tmpfs mounts."""
    tmpfs = {}
    for mount in images.entries(next(folder.glob("mountpoints-*.img"))):
        archive = f"tmpfs-dev-{images.number(mount, fields.MOUNT_DEVICE)}.tar.gz.img"
        target = os.fsdecode(images.data(mount, fields.MOUNT_POINT))
        if images.data(mount, fields.MOUNT_ROOT) == b"/" and target.startswith("/dev") and (folder / archive).exists():
            tmpfs[target] = archive
    (folder / "cgroup.img").unlink(missing_ok=True)
    _forget_socket_mounts(folder / "files.img")
    lock_need = "required" if any(folder.glob("tcp-stream-*.img")) else "none"
    return {"tmpfs": tmpfs, "has_filter": True, "last_pid": 1, "lock_need": lock_need}


def _forget_socket_mounts(image: Path) -> None:
    """CRIU would look for a Unix socket's mount among the dumped ones. Without one, it binds by the path alone."""
    files = list(images.entries(image))
    for entry in files:
        if fields.FILE_UNIX_SOCKET in entry:
            (socket := images.decode(images.data(entry, fields.FILE_UNIX_SOCKET))).pop(fields.SOCKET_MOUNT, None)
            entry[fields.FILE_UNIX_SOCKET] = [images.encode(socket)]
    images.rewrite(image, files)
