"""A few hundred bytes that stand for a listing of files, and later name the files in which another listing differs.

Each entry is hashed to a number, which is added to one cell in each of two rows. Subtracting two sketches cancels all
that the listings share, so a cell that then holds exactly one entry's number identifies that entry. This is an
invertible Bloom filter. It names no file wrongly, but for a hash collision, and may name none where hundreds differ.
"""

import base64
import struct
import zlib
from collections.abc import Mapping

_WIDTH = 64
_CELLS = struct.Struct(f"<{2 * _WIDTH}I")
_MODULUS = 2**32


def sketch_of(listing: Mapping[str, str]) -> str:
    """`listing` has a digest for each path."""
    return base64.b64encode(zlib.compress(_CELLS.pack(*_cells(listing)))).decode()


def differing(listing: Mapping[str, str], sketch: str) -> list[str]:
    """Paths of `listing` that the sketched listing lacks, or has with another digest."""
    recorded = _CELLS.unpack(zlib.decompress(base64.b64decode(sketch)))
    surplus = [(ours - theirs) % _MODULUS for ours, theirs in zip(_cells(listing), recorded, strict=True)]
    numbers = {path: _number(path, digest) for path, digest in listing.items()}
    return sorted(path for path, number in numbers.items() if any(surplus[cell] == number for cell in _places(number)))


def _cells(listing: Mapping[str, str]) -> list[int]:
    cells = [0] * 2 * _WIDTH
    for path, digest in listing.items():
        for cell in _places(number := _number(path, digest)):
            cells[cell] += number
    return [cell % _MODULUS for cell in cells]


def _number(path: str, digest: str) -> int:
    return zlib.crc32(f"{path}\0{digest}".encode(errors="backslashreplace"))


def _places(number: int) -> tuple[int, int]:
    return number % _WIDTH, _WIDTH + number // _WIDTH % _WIDTH
