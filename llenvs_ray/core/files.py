"""Durable writes, of which a reader sees a whole file or none, and the engine's own scripts."""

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
    return files(package).joinpath(name).read_text(encoding="utf-8")


@contextmanager
def staged(staging: Path) -> Iterator[Path]:
    """A fresh path in `staging` to write and then `publish`. Whatever is not published is removed."""
    path = staging / uuid.uuid4().hex
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def new_output(target: Path) -> Iterator[Path]:
    """A path at which to make a file or a folder, which becomes `target` if all goes well. Nothing is replaced."""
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
    _sync(source)
    source.replace(target)
    _sync(target.parent)


def tar_of(entries: Mapping[str, Path], scratch: Path | None = None) -> IO[bytes]:
    """A tar archive of files and folders by their names in it, all owned by root. A large one is kept in `scratch`."""
    file = SpooledTemporaryFile(2**22, dir=str(scratch) if scratch else None)  # noqa: SIM115
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, path in sorted(entries.items()):
            archive.add(path, name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
    return file


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
