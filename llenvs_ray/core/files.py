"""File helpers: atomic and durable writes, tar archives, and the shell scripts that ship with the package."""

import os
import tarfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import IO

from llenvs_ray.core.errors import JobError, MachineError


@cache
def script_text(package: str, name: str) -> str:
    """Return the text of a script that ships in `package`."""
    return files(package).joinpath(name).read_text(encoding="utf-8")


@contextmanager
def staged(staging: Path) -> Iterator[Path]:
    """Yield a fresh path in the folder `staging`, to write and then `publish`.

    An unpublished file is removed on exit.
    """
    path = staging / uuid.uuid4().hex
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def new_output(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a new file or folder, and move it to `target` if the block succeeds.

    Raises `JobError` if `target` exists and is anything but an empty folder.
    """
    try:
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise JobError(f"{target} exists already. Remove it, or choose another `--output`.")
        (target := target.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as staging:
            yield (path := Path(staging) / target.name)
            publish(path, target)
    except OSError as error:
        raise MachineError(f"Cannot write {target}: {error.strerror or error}.") from error


def publish(source: Path, target: Path) -> None:
    """Rename `source` to `target` durably, so that a reader sees either the whole file or none, even after a crash."""
    fsync(source)
    source.replace(target)
    fsync(target.parent)


def tar_of(entries: Mapping[str, Path], scratch: Path | None = None) -> IO[bytes]:
    """Build a tar archive in which root owns every file.

    `entries` maps each name in the archive to a file or folder. An archive over 4 MiB spills to a file in `scratch`.
    """
    file = SpooledTemporaryFile(2**22, dir=str(scratch) if scratch else None)  # noqa: SIM115
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, path in sorted(entries.items()):
            archive.add(path, name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
    return file


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def nearest_existing(path: Path) -> Path:
    """Return the path if it exists, and otherwise the closest folder above it that does."""
    return next(each for each in (path, *path.parents) if os.path.exists(each))
