"""Gets a process through a dump whose working directory, or an open directory, is one of the image's that was removed.

CRIU knows a removed file by its link count of 0, and stores it as a "ghost". An overlay never shows that count for a
directory of a lower layer, and CRIU gives up. So CRIU is told to pass over those, and the ghosts are added afterwards.
"""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llenvs_ray.runtimes.criu import fields, images
from llenvs_ray.runtimes.procfs import count_in, text_of

_REMOVED = " (deleted)"


class RemovedFolder(NamedTuple):
    path: str
    status: os.stat_result


def find(inside: Path) -> dict[str, RemovedFolder]:
    """Return them by the name that CRIU's `--external` takes. `inside` leads to the container's root directory."""
    found: dict[str, RemovedFolder] = {}
    for process in inside.glob("proc/[0-9]*"):
        with suppress(OSError):  # The process has ended.
            for link in (f"{process}/cwd", *(f"{process}/fd/{name}" for name in os.listdir(process / "fd"))):
                with suppress(OSError):
                    if (path := os.readlink(link)).endswith(_REMOVED):
                        found |= _describe(link, path.removesuffix(_REMOVED), inside)
    return found


def add_ghosts(dump: Path, removed: Mapping[str, RemovedFolder]) -> None:
    files, remaps = list(images.entries(dump / "files.img")), list(images.entries(dump / "remap-fpath.img"))
    first = 1 + max((images.number(remap, fields.REMAP_GHOST_ID) for remap in remaps), default=0)
    ghosts = {name: number for number, name in enumerate(removed, first)}
    for entry in files:
        regular = images.decode(images.data(entry, fields.FILE_REGULAR))
        name = os.fsdecode(images.data(regular, fields.REGULAR_NAME))
        if name not in removed or not regular.pop(fields.REGULAR_IS_EXTERNAL, None):
            continue
        (path, status), ghost = removed[name], ghosts[name]
        entry[fields.FILE_REGULAR] = [images.encode(regular | {fields.REGULAR_NAME: [os.fsencode(path)]})]
        remaps.append(
            {
                fields.REMAP_FILE_ID: entry[fields.FILE_ID],
                fields.REMAP_GHOST_ID: [ghost],
                fields.REMAP_KIND: [fields.KIND_GHOST],
            }
        )
        owner: images.CriuMessage = {
            fields.GHOST_UID: [status.st_uid],
            fields.GHOST_GID: [status.st_gid],
            fields.GHOST_MODE: [status.st_mode],
        }
        images.create(dump / f"ghost-file-{ghost:x}.img", fields.GHOST_MAGIC, [owner])
    images.rewrite(dump / "files.img", files)
    images.create(dump / "remap-fpath.img", fields.REMAP_MAGIC, remaps)


def _describe(link: str, path: str, inside: Path) -> dict[str, RemovedFolder]:
    descriptor = os.open(link, os.O_PATH)
    try:
        status, mount = os.fstat(descriptor), count_in(text_of(f"/proc/self/fdinfo/{descriptor}"), "mnt_id:")
    finally:
        os.close(descriptor)
    is_only_named_so = os.path.lexists(f"{inside}{path}{_REMOVED}")
    if is_only_named_so or not (
        stat.S_ISDIR(status.st_mode) and status.st_nlink and status.st_dev == inside.stat().st_dev
    ):
        return {}
    return {f"file[{mount:x}:{status.st_ino:x}]": RemovedFolder(path, status)}
