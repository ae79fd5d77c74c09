"""Finds the files of an image whose owner matters. Without a subuid range, all of an image's files belong to root."""

import re
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.programs import output_of, which_or_apptainers

type OwnedFile = tuple[str, int, int]
"""A path without its leading slash, its user and its group."""

_INCIDENTAL = re.compile(r"(usr|opt|root|var/(cache|log|lib/apt))(/.*)?|home/[^/]+(/\..*)?")
"""Other users own these because of a package manager, an unpacked archive, or an account that nobody has used."""
_LISTED = re.compile(r"^\S+ (\d+)/(\d+) .*? squashfs-root/(.*)$", re.MULTILINE)
_USERS, _PEOPLES_GROUPS = range(1, 2**16), range(1000, 2**16)


def first_of_another_user(files: Iterable[OwnedFile]) -> str | None:
    owned = (path for path, uid, gid in files if uid in _USERS or gid in _PEOPLES_GROUPS)
    return next((f"/{path}" for path in owned if path and not _INCIDENTAL.fullmatch(path)), None)


def files_in_sif(sif: Path) -> Iterator[OwnedFile]:
    parts = output_of(["apptainer", "sif", "list", str(sif)])
    if not (start := re.search(r"\|(\d+)-\d+ *\|FS", parts)):
        raise RuntimeCallError(f"{sif} holds no filesystem")
    listing = output_of([which_or_apptainers("unsquashfs") or "unsquashfs", "-lln", "-o", start[1], str(sif)])
    return ((path, int(uid), int(gid)) for uid, gid, path in _LISTED.findall(listing))


def files_in_layers(cache: Path) -> Iterator[OwnedFile]:
    """`cache` is the folder into which Apptainer has downloaded an image's layers."""
    for blob in cache.glob("**/blobs/sha256/*"):
        with suppress(tarfile.ReadError), tarfile.open(blob, "r|*") as layer:  # The other blobs are JSON.
            yield from ((each.name.removeprefix(".").strip("/"), each.uid, each.gid) for each in layer)
