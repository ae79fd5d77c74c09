"""Summarises a file listing in a few hundred bytes, from which the files that another listing changes can be named.

The summary is an invertible Bloom filter. Each entry of the listing is hashed to a number, which is added to one cell
in each of two rows. Subtracting two summaries cancels every entry that the listings share, so a cell that is left
holding exactly one entry's number identifies that entry. A file is named wrongly only after a hash collision. If
hundreds of files differ, it may be that none can be named.
"""

import base64
import struct
import zlib
from collections.abc import Mapping

_WIDTH = 64
_CELLS = struct.Struct(f"<{2 * _WIDTH}I")
_MODULUS = 2**32


class ListingSummary:
    """The summary of a listing whose entries come and go. An entry is a path and a digest of its file."""

    def __init__(self, listing: Mapping[str, str] | None = None) -> None:
        self._sums = [0] * 2 * _WIDTH
        for path, digest in (listing or {}).items():
            self.add(path, digest)

    def add(self, path: str, digest: str) -> None:
        for cell in _cell_indices(number := _entry_hash(path, digest)):
            self._sums[cell] += number

    def remove(self, path: str, digest: str) -> None:
        for cell in _cell_indices(number := _entry_hash(path, digest)):
            self._sums[cell] -= number

    @property
    def cells(self) -> list[int]:
        return [total % _MODULUS for total in self._sums]

    def encode(self) -> str:
        return base64.b64encode(zlib.compress(_CELLS.pack(*self.cells))).decode()


def summarize_listing(listing: Mapping[str, str]) -> str:
    """Summarise a listing that maps each path to a digest of its file."""
    return ListingSummary(listing).encode()


def differing_paths(listing: Mapping[str, str], summary: str) -> list[str]:
    """Return the paths of `listing` that the summarised listing lacks, or has with a different digest."""
    recorded = _CELLS.unpack(zlib.decompress(base64.b64decode(summary)))
    cells = ListingSummary(listing).cells
    difference = [(ours - theirs) % _MODULUS for ours, theirs in zip(cells, recorded, strict=True)]
    numbers = {path: _entry_hash(path, digest) for path, digest in listing.items()}
    return sorted(
        path for path, number in numbers.items() if any(difference[cell] == number for cell in _cell_indices(number))
    )


def _entry_hash(path: str, digest: str) -> int:
    return zlib.crc32(f"{path}\0{digest}".encode(errors="backslashreplace"))


def _cell_indices(number: int) -> tuple[int, int]:
    return number % _WIDTH, _WIDTH + number // _WIDTH % _WIDTH
