"""The private `/tests` and `/logs/verifier`. This runs in the helper, whose root is the container's.

A mount is lost when a process of another namespace removes or renames the directory that it is on. So each of those
directories is first made a mount point in the container's own namespace too, where the kernel then refuses both. A
process that made a namespace of its own beforehand can still do it, and that is noticed.
"""

import errno
import os
import shutil
import stat
from contextlib import ExitStack, suppress

from llenvs_ray.runtimes.isolation.settings import LOGS, TESTS
from llenvs_ray.runtimes.linux import kernel

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_TRIES = 200
_LOST_RACE = (errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.ENOTEMPTY, errno.EINVAL)


class PrivateMounts:
    def __init__(self, folder: str, shows_tests: bool, inotify: int) -> None:
        """Create this before the helper enters the container, because `folder` is on the node."""
        shutil.rmtree(folder, ignore_errors=True)
        os.makedirs(folder)
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            kernel.unshare_mounts()
            kernel.mount_tmpfs(folder)
        self._inotify, self._undo = inotify, ExitStack()
        self._watches: list[int] = []
        self._private: dict[str, int] = {}
        self._shown: int | None = None
        for path, mode in ((TESTS, 0o755), (LOGS, 0o777)):
            os.mkdir(source := f"{folder}/{os.path.basename(path)}")
            os.chmod(source, mode)
            opened = os.open(source, _DIRECTORY)
            self._private[path] = kernel.clone_mount(opened)
            if shows_tests and path == TESTS:
                self._shown = kernel.clone_mount(opened)
            os.close(opened)

    def pin(self) -> None:
        """Make the paths mount points. Call this in the container's mount namespace, where the policy may race it."""
        for path in (TESTS, os.path.dirname(LOGS), LOGS):
            if not any(self._try_to_pin(path) for _ in range(_TRIES)):
                raise OSError(f"a process keeps replacing {path}")
        if self._shown is not None:
            self._attach(self._shown, TESTS)
            self._undo.callback(kernel.unmount, TESTS)
            kernel.make_read_only(TESTS)

    def enter(self) -> None:
        kernel.unshare_mounts()
        for path, mount in self._private.items():
            self._attach(mount, path)

    def stayed_in_place(self) -> bool:
        """Return whether both paths have led to the private directories all along. Call this only once."""
        unmoved = [kernel.remove_watch(self._inotify, watch) for watch in self._watches]
        return all(unmoved) and all(_leads_to(path, mount) for path, mount in self._private.items())

    def unpin(self) -> None:
        """Put back whatever the policy had at those paths. Call this in the container's mount namespace."""
        with suppress(OSError):
            self._undo.close()

    def _try_to_pin(self, path: str) -> bool:
        try:
            with ExitStack() as undo, ExitStack() as opened:
                shown = _make_directory(path, undo)
                opened.callback(os.close, target := os.open(path, _DIRECTORY | os.O_NOFOLLOW))
                opened.callback(os.close, source := os.open(shown, _DIRECTORY))
                opened.callback(os.close, mount := kernel.clone_mount(source))
                opened.callback(os.chdir, "/")
                kernel.attach_mount(mount, target)
                os.fchdir(target)
                watch = kernel.watch_for_rename(self._inotify, ".")
                if not _leads_to(path, mount):
                    os.fchdir(mount)
                    kernel.unmount(".")
                    return False
                self._watches.append(watch)
                undo.callback(kernel.unmount, path)
                self._undo.enter_context(undo.pop_all())
                return True
        except OSError as error:
            if error.errno not in _LOST_RACE:
                raise
            return False

    @staticmethod
    def _attach(mount: int, path: str) -> None:
        target = os.open(path, _DIRECTORY | os.O_NOFOLLOW)
        kernel.attach_mount(mount, target)
        os.close(target)


def _make_directory(path: str, undo: ExitStack) -> str:
    """Make sure that `path` is a real directory, and return the directory whose content belongs there.

    The two differ when `path` was a link to a directory, which is moved aside.
    """
    content = path
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            return path
        os.rename(path, aside := f"{path}.{os.urandom(4).hex()}")
        undo.callback(os.rename, aside, path)
        content = aside if os.path.isdir(aside) else path
    os.mkdir(path)
    undo.callback(_remove_if_empty, path)
    return content


def _remove_if_empty(path: str) -> None:
    with suppress(OSError):
        os.rmdir(path)


def _leads_to(path: str, folder: int) -> bool:
    try:
        return os.path.samestat(os.lstat(path), os.fstat(folder))
    except OSError:
        return False
