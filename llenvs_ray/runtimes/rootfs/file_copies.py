"""Reads files with all their attributes, and writes them into another tree.

A file is read once, and each block goes to every observer. So an archive, a digest and a copy of the file hold the same
bytes, even if a process is writing to it. A layer can have very many files, so this code makes few calls for each.
"""

import errno
import os
import stat
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from llenvs_ray.runtimes.rootfs.opaque import make_opaque

BLOCK_BYTES = 2**20
"""Stored digests depend on this size."""
_MOST_OPEN_FOLDERS = 16
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)
"""The errors that show that a running process has removed a file, or put a file of another kind in its place."""


@dataclass(slots=True)
class SourceFile:
    """A file of any kind that is being read. Its path starts with `.`."""

    path: str
    status: os.stat_result
    xattrs: Sequence[tuple[str, bytes]] = ()
    """Its extended attributes, without those of overlays and SELinux, which belong to the node."""
    symlink_target: str = ""
    first_name: str = ""
    """The path under which the file was read already, if this path is a further hard link to it."""
    extents: Sequence[tuple[int, int]] = ()
    """The offset and the length of each part of the content that is no hole."""
    is_sparse: bool = False
    descriptor: int | None = None
    """It is open if the file is a regular one, and this is its first name."""
    observers: tuple[Callable[[int, bytes], object], ...] = ()
    """Each is called with the offset and the bytes of each block."""

    def read(self) -> Iterator[bytes]:
        """Yield the extents in blocks, and show each block to the observers. Zeros fill up a file that has shrunk."""
        if self.descriptor is None:
            return
        for start, length in self.extents:
            for offset in range(start, start + length, BLOCK_BYTES):
                wanted = min(BLOCK_BYTES, start + length - offset)
                block = os.pread(self.descriptor, wanted, offset)
                while len(block) < wanted:
                    missing = wanted - len(block)
                    block += os.pread(self.descriptor, missing, offset + len(block)) or bytes(missing)
                for observe in self.observers:
                    observe(offset, block)
                yield block


def statuses_of(root: Path, paths: Iterable[str]) -> dict[str, os.stat_result]:
    """Return the status of each of the paths that exists, parents first."""
    statuses, prefix = {}, f"{root}/"
    for path in sorted(paths):
        try:
            statuses[path] = os.lstat(prefix + path)
        except (FileNotFoundError, NotADirectoryError):  # A running process has removed it.
            continue
    return statuses


def read_files(
    statuses: Mapping[str, os.stat_result],
    root_of: Callable[[str], Path],
    inodes: Mapping[str, int] | None = None,
    flags: int = 0,
) -> Generator[SourceFile]:
    """Yield each file while it is open. A file that a running process has removed is left out.

    `root_of` gives the tree that a path lies in, and `flags` are added to open it. `inodes` tells which paths are hard
    links to one file, where their statuses do not.
    """
    folders, first_names = {""}, dict[Hashable, str]()
    with closing(_OpenFolders()) as parents:
        for path, status in statuses.items():
            # Only a directory that was yielded can be a parent, or a link could lead a writer out of the tree.
            if path.rpartition("/")[0] not in folders:
                continue
            identity = None
            if status.st_nlink > 1 and stat.S_IFMT(status.st_mode) not in (stat.S_IFDIR, stat.S_IFSOCK):
                identity = status.st_size, (inodes or {}).get(path) or (status.st_dev, status.st_ino)
            if identity in first_names:
                yield SourceFile(path, status, first_name=first_names[identity])
                continue
            file = SourceFile(path, status)
            try:
                if _open(parents, root_of(path), file, flags):
                    if stat.S_ISDIR(status.st_mode):
                        folders.add(path)
                    elif identity:
                        first_names[identity] = path
                    yield file
            finally:
                if file.descriptor is not None:
                    os.close(file.descriptor)


class _OpenFolders:
    """Reaches a tree's files without following a link, even one that a running process swaps in for a directory."""

    def __init__(self) -> None:
        self._root: Path | None = None
        self._chain: list[tuple[str, int]] = []
        """The path and the descriptor of the last file's directory, after those of its ancestors."""

    def locate(self, root: Path, path: str) -> tuple[int, str]:
        """Return a descriptor of the path's directory, which stays open until the next call, and its name there."""
        if root is not self._root:
            self.close()
            self._root, self._chain = root, [(".", os.open(root, os.O_PATH))]
        folder, _, name = path.rpartition("/")
        return self._descriptor_of(folder or "."), name

    def close(self) -> None:
        while self._chain:
            os.close(self._chain.pop()[1])

    def _descriptor_of(self, folder: str) -> int:
        chain = self._chain
        while folder != chain[-1][0] and not folder.startswith(f"{chain[-1][0]}/"):
            os.close(chain.pop()[1])
        for name in folder[len(chain[-1][0]) :].split("/")[1:]:
            above, descriptor = chain[-1]
            chain.append(
                (f"{above}/{name}", os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor))
            )
            if len(chain) > _MOST_OPEN_FOLDERS:
                os.close(chain.pop(1)[1])
        return chain[-1][1]


def _open(parents: _OpenFolders, root: Path, file: SourceFile, flags: int) -> bool:
    """Fill in what `file` lacks beside its path and status. Returns false if the file is gone."""
    try:
        parent, name = parents.locate(root, file.path)
        if not stat.S_ISREG(file.status.st_mode):
            file.symlink_target = os.readlink(name, dir_fd=parent) if stat.S_ISLNK(file.status.st_mode) else ""
            file.xattrs = xattrs_of(f"/proc/self/fd/{parent}/{name}")
            return True
        file.descriptor = descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, dir_fd=parent)
    except OSError as error:
        if error.errno in _GONE:
            return False
        raise
    file.status = status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        return False
    file.xattrs, file.extents = xattrs_of(descriptor), [(0, status.st_size)]
    # Extended attributes can take a block of their own, which makes up for a hole in the count.
    may_have_holes = status.st_blocks * 512 < status.st_size or (file.xattrs and status.st_size)
    if may_have_holes and (extents := _extents(descriptor, status.st_size)) != file.extents:
        file.extents, file.is_sparse = extents, True
    return True


def xattrs_of(file: int | str) -> list[tuple[str, bytes]]:
    """Return the extended attributes of a descriptor or a path, sorted by name, as `SourceFile` has them."""
    found, is_open = [], isinstance(file, int)
    try:
        for name in os.listxattr(file, follow_symlinks=is_open):
            if ".overlay." not in name and name != "security.selinux":
                with suppress(OSError):  # A running process can remove the attribute.
                    found.append((name, os.getxattr(file, name, follow_symlinks=is_open)))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
    return found and sorted(found)


def _extents(descriptor: int, size: int) -> list[tuple[int, int]]:
    extents, end = [], 0
    try:
        while (start := os.lseek(descriptor, end, os.SEEK_DATA)) < size:
            end = min(os.lseek(descriptor, start, os.SEEK_HOLE), size)
            extents.append((start, end - start))
    except OSError as error:
        if error.errno != errno.ENXIO:  # Nothing but a hole is left.
            raise
    # tar pads each extent to 512 bytes, so only the last one may have another length.
    is_aligned = all(length % 512 == 0 for _, length in extents[:-1])
    return extents if is_aligned else [(0, size)]


class TreeWriter:
    """Copies files into `root`, parents first. A failure never reaches the files' reader: `finish` raises it."""

    def __init__(self, root: Path) -> None:
        self.root, self._prefix = root, f"{root}/"
        self._folders: dict[str, SourceFile] = {}
        self._error: OSError | None = None
        self._descriptor = -1
        self._as_created: tuple[int, int, int] | None = None
        """A mode and an owner that a regular file gets from its creation alone. Most files have the same ones."""

    def copying(self, files: Iterable[SourceFile]) -> Generator[SourceFile]:
        """Pass the files on. Each is copied as its content is read."""
        for file in files:
            try:
                self._attempt(self._create, file)
                yield file
                if not file.first_name and file.path not in self._folders:
                    self._attempt(self._set_attributes, file)
            finally:
                if self._descriptor >= 0:
                    descriptor, self._descriptor = self._descriptor, -1
                    os.close(descriptor)

    def add_whiteout(self, path: str) -> None:
        self._attempt(self._require_folder, path.rpartition("/")[0])
        self._attempt(os.mknod, self._prefix + path, stat.S_IFCHR, 0)

    def make_opaque(self, path: str, xattr_prefix: str) -> None:
        self._attempt(self._require_folder, path)
        self._attempt(make_opaque, self._prefix + path, xattr_prefix)

    def finish(self) -> None:
        """Give the directories their attributes. Any earlier, new files would inherit those and change the times."""
        for folder in self._folders.values():
            self._attempt(self._set_attributes, folder)
        if self._error:
            raise self._error

    def _attempt[*Args](self, work: Callable[[*Args], object], *args: *Args) -> None:
        if not self._error:
            try:
                work(*args)
            except OSError as error:
                self._error = error

    def _require_folder(self, path: str) -> None:
        if path not in self._folders:  # The path could lead through a symbolic link, and out of the tree.
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)

    def _create(self, file: SourceFile) -> None:
        target, mode = self._prefix + file.path, file.status.st_mode
        if file.descriptor is not None:
            self._descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777)
            file.observers += (self._write,)
            if file.is_sparse:
                os.ftruncate(self._descriptor, file.status.st_size)
        elif file.first_name:
            os.link(self._prefix + file.first_name, target, follow_symlinks=False)
        elif stat.S_ISDIR(mode):
            os.mkdir(self.root if file.path == "." else target, 0o700)
            self._folders[file.path] = file
        elif stat.S_ISLNK(mode):
            os.symlink(file.symlink_target, target)
        else:
            os.mknod(target, stat.S_IFMT(mode) | 0o600, file.status.st_rdev)

    def _write(self, offset: int, block: bytes) -> None:
        try:
            while block and not self._error:
                written = os.pwrite(self._descriptor, block, offset)
                offset, block = offset + written, block[written:]
        except OSError as error:
            self._error = error

    def _set_attributes(self, file: SourceFile) -> None:
        status, is_open = file.status, file.descriptor is not None
        target = self._descriptor if is_open else self._prefix + file.path
        if (wanted := (status.st_mode, status.st_uid, status.st_gid)) != self._as_created:
            if is_open and wanted == ((made := os.fstat(self._descriptor)).st_mode, made.st_uid, made.st_gid):
                self._as_created = wanted
            else:  # A change of owner clears the setuid bit and the file's capabilities, so it comes first.
                os.chown(target, status.st_uid, status.st_gid, follow_symlinks=is_open)
                if not stat.S_ISLNK(status.st_mode):
                    os.chmod(target, stat.S_IMODE(status.st_mode))
        # A layer keeps only the mode, the owner and the time of a socket.
        for name, value in () if stat.S_ISSOCK(status.st_mode) else file.xattrs:
            os.setxattr(target, name, value, follow_symlinks=is_open)
        os.utime(target, ns=(status.st_mtime_ns, status.st_mtime_ns), follow_symlinks=is_open)
