"""Encodes files as the members of a POSIX tar archive, with GNU tar's records for holes and extended attributes.

Python's `tarfile` writes no sparse files, and takes several times as long over a header. No member has a time.
"""

import os
import stat
import struct
import sys
import zlib
from collections.abc import Iterator
from functools import lru_cache

from llenvs_ray.runtimes.rootfs.file_copies import SourceFile

_BLOCK, _NAME_BYTES = 512, 100
END = bytes(2 * _BLOCK)
_HEADER = struct.Struct("100s24s12s12s8s1s100s8s64x16s167x")
_MAGIC = b"ustar\x0000"
_FILE_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
_REGULAR, _HARD_LINK, _DIRECTORY, _EXTENDED = b"0", b"1", b"5", b"x"
_TYPES = {
    stat.S_IFREG: _REGULAR,
    stat.S_IFLNK: b"2",
    stat.S_IFCHR: b"3",
    stat.S_IFBLK: b"4",
    stat.S_IFDIR: _DIRECTORY,
    stat.S_IFIFO: b"6",
}


def text_member(name: str, content: bytes) -> bytes:
    return _header(name.encode(), _REGULAR, len(content), (0o644, os.geteuid(), os.getegid(), 0)) + _padded(content)


def file_member(folder: str, file: SourceFile) -> Iterator[bytes]:
    """Yield the member for a file, whose path is taken as relative to `folder`. A socket has none."""
    status = file.status
    if not (kind := _HARD_LINK if file.first_name else _TYPES.get(stat.S_IFMT(status.st_mode))):
        return
    name = (folder + file.path[1:] + "/" * (kind == _DIRECTORY)).encode(*_FILE_NAMES)
    link = (folder + file.first_name[1:] if file.first_name else file.symlink_target).encode(*_FILE_NAMES)
    records, hole_map, size = [], b"", status.st_size if file.extents else 0
    if file.is_sparse:
        records += [(b"GNU.sparse.major", b"1"), (b"GNU.sparse.minor", b"0"), (b"GNU.sparse.name", name)]
        records.append((b"GNU.sparse.realsize", b"%d" % status.st_size))
        extents = [*file.extents, (status.st_size, 0)]
        hole_map = _padded(b"%d\n" % len(extents) + b"".join(b"%d\n%d\n" % extent for extent in extents))
        name, size = f"{folder}/GNUSparseFile".encode(), len(hole_map) + sum(length for _, length in extents)
    if len(name) > _NAME_BYTES:
        records.append((b"path", name))
    if len(link) > _NAME_BYTES:
        records.append((b"linkpath", link))
    for key, value in file.xattrs:
        records.append((b"SCHILY.xattr." + os.fsencode(key).replace(b"%", b"%25").replace(b"=", b"%3D"), value))
    if records:
        extended = b"".join(_record(key, value) for key, value in records)
        yield _header(b"PaxHeader", _EXTENDED, len(extended)) + _padded(extended)
    yield _header(name, kind, size, (status.st_mode, status.st_uid, status.st_gid, status.st_rdev), link) + hole_map
    yield from file.read()
    yield bytes(-size % _BLOCK)


def _header(
    name: bytes, kind: bytes, size: int, attributes: tuple[int, int, int, int] = (0o644, 0, 0, 0), link: bytes = b""
) -> bytes:
    mode_and_owner, device = _encoded(*attributes)
    header = _HEADER.pack(name, mode_and_owner, _number(size, 12), b"0" * 11, b" " * 8, kind, link, _MAGIC, device)
    # The checksum is the sum of the bytes. No header's sum reaches Adler-32's modulus, so its lower half is that sum.
    return b"%s%06o\0%s" % (header[:148], zlib.adler32(header, 0) & 0xFFFF, header[155:])


@lru_cache(256)
def _encoded(mode: int, uid: int, gid: int, device: int) -> tuple[bytes, bytes]:
    mode_and_owner = b"".join(_number(value, 8) for value in (stat.S_IMODE(mode), uid, gid))
    return mode_and_owner, _number(os.major(device), 8) + _number(os.minor(device), 8)


def _number(value: int, width: int) -> bytes:
    """Encode a number in octal or, if that does not fit into the field, in GNU tar's binary form."""
    octal = b"%0*o\0" % (width - 1, value)
    return octal if len(octal) == width else b"\x80" + value.to_bytes(width - 1)


def _record(key: bytes, value: bytes) -> bytes:
    """Encode one record of an extended header. It starts with its length, which counts its own digits."""
    rest = b" %s=%s\n" % (key, value)
    return b"%d%s" % (len(rest) + len(str(len(rest) + len(str(len(rest))))), rest)


def _padded(content: bytes) -> bytes:
    return content + bytes(-len(content) % _BLOCK)
