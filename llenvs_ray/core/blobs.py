"""A folder of immutable files, each named by its SHA-256 and checked against that name before use."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.core.files import publish, staged


@dataclass(frozen=True)
class Blobs:
    folder: Path

    def put(self, chunks: Iterable[bytes], suffix: str) -> str:
        """Store the bytes durably and return their name."""
        checksum = hashlib.sha256()
        with staged(self.folder) as path:
            with path.open("wb") as file:
                for chunk in chunks:
                    checksum.update(chunk)
                    file.write(chunk)
            name = checksum.hexdigest() + suffix
            publish(path, self.folder / name)
        return name

    def adopt(self, name: str, sources: Iterable["Blobs"]) -> None:
        """Copy a blob in from whichever of `sources` has it, unless it is here."""
        if not (self.folder / name).exists():
            source = next((source for source in sources if (source.folder / name).exists()), self)
            with source.verified(name).open("rb") as file:
                self.put(iter(lambda: file.read(2**20), b""), Path(name).suffix)

    def verified(self, name: str) -> Path:
        path = self.folder / name
        try:
            with path.open("rb") as file:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:
            raise SnapshotError(f"snapshot file {name} is missing") from None
        if checksum != path.stem:
            raise SnapshotError(f"snapshot file {name} fails its checksum")
        return path
