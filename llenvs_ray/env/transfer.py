"""Copying files into and out of a container. No name or link in a download can lead outside its target folder."""

import asyncio
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from llenvs_ray.sandbox.channel import Channel

MAX_DOWNLOAD_BYTES = 2**29


class TooLargeError(OSError):
    pass


async def download(channel: Channel, source: str, target: Path, exclude: Sequence[str] = ()) -> None:
    """Copy a file, or a directory's content, to the host. Raises `FileNotFoundError` if `source` is neither."""
    with tempfile.TemporaryFile() as file:
        if not (kind := await channel.pack(source, MAX_DOWNLOAD_BYTES + 1, exclude, file)):
            raise FileNotFoundError(f"{source} is neither a file nor a directory")
        if file.tell() > MAX_DOWNLOAD_BYTES:
            raise TooLargeError(f"{source} is over {MAX_DOWNLOAD_BYTES // 2**20} MiB")
        file.seek(0)
        await asyncio.to_thread(_unpack if kind == "directory" else _write, file, target)


async def upload(channel: Channel, source: Path, target: str) -> None:
    """Copy a file, or a directory's content, into the container."""
    if source.is_dir():
        status, problem = await channel.upload(source, target)
        if status:
            raise OSError(problem.decode(errors="replace").strip())
        return
    with tempfile.TemporaryDirectory(prefix="llenvs-ray.upload.") as folder:
        shutil.copy(source, Path(folder, PurePosixPath(target).name))
        await upload(channel, Path(folder), str(PurePosixPath(target).parent))


def _write(file: BinaryIO, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as copy:
        shutil.copyfileobj(file, copy)


def _unpack(file: BinaryIO, target: Path) -> None:
    def harmless(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        try:
            return None if member.issparse() else tarfile.data_filter(member, folder)
        except tarfile.FilterError:
            return None

    target.mkdir(parents=True, exist_ok=True)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            archive.extractall(target, filter=harmless)
    except (tarfile.TarError, KeyError) as error:
        raise OSError(f"the container's tar gave a damaged archive: {error}") from None
