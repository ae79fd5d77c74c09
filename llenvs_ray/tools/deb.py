"""Takes a program and shared libraries out of a .deb file."""

import io
import lzma
import re
import shutil
import tarfile
from pathlib import Path, PurePosixPath

_AR_MAGIC, _AR_HEADER_BYTES = b"!<arch>\n", 60
_LIBRARY_FOLDER = re.compile(r"(usr/)?lib/\w+-linux-gnu")
_LIBRARY_NAME = re.compile(r"[\w.+-]+\.so(\.[\w.]+)?")


def unpack(deb: bytes, program: str, folder: Path) -> None:
    """Write the package's shared libraries, and `program` if the package has it, side by side into `folder`.

    Only the last part of a member's path is used, and a link can only lead to a library beside it, so nothing is
    written outside `folder`. Raises `ValueError` for an archive that is damaged or has a path that leads out of it.
    """
    try:
        with tarfile.open(fileobj=io.BytesIO(_data_archive(deb))) as archive:
            for member in archive:
                if (path := PurePosixPath(member.name)).is_absolute() or ".." in path.parts:
                    raise ValueError(f"the path {member.name} leads out of the archive")
                if str(path) == program or _is_library(path):
                    _write(archive, member, folder / path.name)
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        raise ValueError("its files are damaged, or compressed in an unknown way") from error


def _is_library(path: PurePosixPath) -> bool:
    return bool(_LIBRARY_FOLDER.fullmatch(str(path.parent)) and _LIBRARY_NAME.fullmatch(path.name))


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    if member.issym():
        if _LIBRARY_NAME.fullmatch(library := PurePosixPath(member.linkname).name):
            target.symlink_to(library)
    elif content := archive.extractfile(member):
        with target.open("xb") as file:
            shutil.copyfileobj(content, file)
        target.chmod(0o755)


def _data_archive(deb: bytes) -> bytes:
    """Return the tar archive of the package's files. A .deb file is an `ar` archive with that among its members."""
    position = len(_AR_MAGIC)
    while deb.startswith(_AR_MAGIC) and (header := deb[position : position + _AR_HEADER_BYTES]):
        start, size = position + _AR_HEADER_BYTES, abs(int(header[48:58]))
        if header.startswith(b"data.tar"):
            return deb[start : start + size]
        position = start + size + size % 2
    raise ValueError("it is not a Debian package")
