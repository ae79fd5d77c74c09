"""A folder of immutable files, each named by its SHA-256 and checked against that name before use."""

import fcntl
import hashlib
import math
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.core.files import publish, staged

_LEDGER = ".used"


@dataclass(frozen=True)
class BlobStore:
    folder: Path
    quota: int | None = None
    """The most bytes that it may hold, over all the processes that write to it."""
    borrows: bool = False
    """It links to other folders' blobs in place of copying them, and so must not outlive those."""

    def put(self, chunks: Iterable[bytes], suffix: str) -> str:
        """Store the bytes durably and return their name."""
        checksum, size, room = hashlib.sha256(), 0, math.inf if self.quota is None else self.quota - self._count(0)
        with staged(self.folder) as path:
            with path.open("wb") as file:
                for chunk in chunks:
                    checksum.update(chunk)
                    if (size := size + len(chunk)) <= room:
                        file.write(chunk)
                    elif size > (self.quota or 0):
                        raise self._full()
            name = checksum.hexdigest() + suffix
            is_new = not (self.folder / name).exists()
            if size > room and is_new:
                raise self._full()
            if is_new:
                self._count(size)
            if size <= room:  # Writing an old one again mends it if it was damaged.
                publish(path, self.folder / name)
        return name

    def adopt(self, name: str, sources: Iterable["BlobStore"]) -> None:
        """Copy a blob in from whichever of `sources` has it, unless it is here."""
        if not (self.folder / name).exists():
            source = next((source for source in sources if (source.folder / name).exists()), self)
            if self.borrows:
                (self.folder / name).symlink_to((source.folder / name).resolve())
                return
            with source.verified(name).open("rb") as file:
                self.put(chunks_of(file), Path(name).suffix)

    def link(self, name: str, source: "BlobStore") -> None:
        """Share a blob of another folder on the same filesystem. Its space is freed when the last folder removes it."""
        with suppress(FileExistsError):
            os.link(source.folder / name, self.folder / name, follow_symlinks=False)

    def verified(self, name: str) -> Path:
        with _reading(name), (path := self.folder / name).open("rb") as file:
            _check(name, hashlib.file_digest(file, "sha256").hexdigest())
        return path

    def read(self, name: str) -> bytes:
        """A small one, checked like any other."""
        with _reading(name), open(os.path.join(self.folder, name), "rb", buffering=0) as file:
            content = file.readall()
        _check(name, hashlib.sha256(content).hexdigest())
        return content

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            size = (self.folder / name).stat().st_size
            (self.folder / name).unlink()
            self._count(-size)

    def keep_only(self, names: Collection[str]) -> None:
        """For when nothing else writes."""
        for path in self.folder.iterdir():
            if path.name not in names:
                path.unlink(missing_ok=True)

    def _count(self, change: int) -> int:
        """The bytes in use after `change`. A ledger spares a listing of the folder for each write."""
        if self.quota is None:
            return 0
        with self._ledger() as ledger:
            text = os.pread(ledger, 20, 0)
            used = int(text) if text else sum(_size(path) for path in self.folder.glob("?*.*"))
            if change > 0 and used + change > self.quota:
                raise self._full()
            os.pwrite(ledger, b"%20d" % (used + change if text or change > 0 else used), 0)
        return used + change

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        descriptor = os.open(self.folder / _LEDGER, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _full(self) -> SnapshotError:
        return SnapshotError(f"the snapshot store would pass its quota of {(self.quota or 0) / 1e9:g} GB")


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(2**20), b"")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise SnapshotError(f"snapshot file {name} is missing") from None
    except OSError as error:
        raise SnapshotError(f"snapshot file {name} cannot be read: {error.strerror}") from None


def _check(name: str, checksum: str) -> None:
    if checksum != name.partition(".")[0]:
        raise SnapshotError(f"snapshot file {name} fails its checksum")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
