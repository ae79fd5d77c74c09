"""A content-addressed store: a folder of immutable files (blobs), each named by its SHA-256 and verified before use."""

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

_CHUNK_BYTES = 2**20
_LEDGER = ".used"
"""A file in the store that holds the number of bytes in use, so that a write need not list the whole folder."""


@dataclass(frozen=True)
class BlobStore:
    folder: Path
    quota: int | None = None
    """The most bytes that the store may hold. The limit is shared by all processes that write to it."""
    borrows: bool = False
    """If true, `adopt` makes symbolic links instead of copies, so this store must not outlive the stores it links
    to."""

    def put(self, chunks: Iterable[bytes], suffix: str) -> str:
        """Store the bytes durably and return the blob's name. Raises `SnapshotError` if they would exceed the quota."""
        checksum, size, room = (
            hashlib.sha256(),
            0,
            math.inf if self.quota is None else self.quota - self._update_usage(0),
        )
        with staged(self.folder) as path:
            with path.open("wb") as file:
                for chunk in _joined(chunks):
                    checksum.update(chunk)
                    if (size := size + len(chunk)) <= room:
                        file.write(chunk)
                        if len(chunk) >= _CHUNK_BYTES:
                            # This starts the write to the disk, so that little of it is left to wait for at the end.
                            os.posix_fadvise(file.fileno(), size - len(chunk), len(chunk), os.POSIX_FADV_DONTNEED)
                    elif size > (self.quota or 0):
                        raise self._quota_error()
            name = checksum.hexdigest() + suffix
            is_new = not (self.folder / name).exists()
            if size > room and is_new:
                raise self._quota_error()
            if is_new:
                self._update_usage(size)
            if size <= room:  # Rewriting a blob that exists already repairs it if it was damaged.
                publish(path, self.folder / name)
        return name

    def adopt(self, name: str, sources: Iterable["BlobStore"]) -> None:
        """Copy a blob from the first of `sources` that has it, unless this store has it already."""
        if not (self.folder / name).exists():
            source = next((source for source in sources if (source.folder / name).exists()), self)
            if self.borrows:
                (self.folder / name).symlink_to((source.folder / name).resolve())
                return
            with source.verified(name).open("rb") as file:
                self.put(chunks_of(file), Path(name).suffix)

    def link(self, name: str, source: "BlobStore") -> None:
        """Hard-link a blob from a store on the same filesystem. Its space is freed when the last store removes it."""
        with suppress(FileExistsError):
            os.link(source.folder / name, self.folder / name, follow_symlinks=False)

    def verified(self, name: str) -> Path:
        """Return a blob's path after checking its content against its name."""
        with _translate_read_errors(name), (path := self.folder / name).open("rb") as file:
            _check_checksum(name, hashlib.file_digest(file, "sha256").hexdigest())
        return path

    def read(self, name: str) -> bytes:
        """Read a small blob into memory and verify its checksum."""
        with _translate_read_errors(name), open(os.path.join(self.folder, name), "rb", buffering=0) as file:
            content = file.readall()
        _check_checksum(name, hashlib.sha256(content).hexdigest())
        return content

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            size = (self.folder / name).stat().st_size
            (self.folder / name).unlink()
            self._update_usage(-size)

    def keep_only(self, names: Collection[str]) -> None:
        """Remove every blob that is not in `names`. Call this only while no other process writes to the store."""
        for path in self.folder.iterdir():
            if path.name not in names:
                path.unlink(missing_ok=True)

    def _update_usage(self, change: int) -> int:
        """Add `change` to the ledger and return the bytes then in use. Raises if an increase would exceed the quota."""
        if self.quota is None:
            return 0
        with self._locked_ledger() as ledger:
            text = os.pread(ledger, 20, 0)
            used = int(text) if text else sum(_size(path) for path in self.folder.glob("?*.*"))
            if change > 0 and used + change > self.quota:
                raise self._quota_error()
            os.pwrite(ledger, b"%20d" % (used + change if text or change > 0 else used), 0)
        return used + change

    @contextmanager
    def _locked_ledger(self) -> Iterator[int]:
        from llenvs_ray.core.locks import LEASE, lease  # A node daemon without a quota is spared this import.

        with lease(self.folder / LEASE):  # NFS only promises fresh content for a file that is opened after this.
            descriptor = os.open(self.folder / _LEDGER, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    def _quota_error(self) -> SnapshotError:
        return SnapshotError(f"the snapshot store would pass its quota of {(self.quota or 0) / 1e9:g} GB")


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    """Read a file in chunks of 1 MiB."""
    return iter(lambda: file.read(_CHUNK_BYTES), b"")


def _joined(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Join small chunks, because each write and each update of a checksum has a cost of its own."""
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk)) >= _CHUNK_BYTES:
            yield b"".join(parts)
            parts, size = [], 0
    yield b"".join(parts)


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise SnapshotError(f"snapshot file {name} is missing") from None
    except OSError as error:
        raise SnapshotError(f"snapshot file {name} cannot be read: {error.strerror}") from None


def _check_checksum(name: str, checksum: str) -> None:
    if checksum != name.partition(".")[0]:
        raise SnapshotError(f"snapshot file {name} fails its checksum")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
