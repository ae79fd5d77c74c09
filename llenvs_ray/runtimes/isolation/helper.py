"""The process that serves one grading. Its root is the container's, so no path or link leads to the node's files.

Each request is a line of JSON with a method and its arguments. Each reply is a line of JSON with an `error`, or with a
`status` and the `size` of the bytes that follow it.
"""

import json
import os
import select
import shutil
import signal
import socket
import tarfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from io import BufferedRWPair
from typing import Any

from llenvs_ray.runtimes.forkserver.link import Link
from llenvs_ray.runtimes.isolation.mounts import PrivateMounts
from llenvs_ray.runtimes.isolation.settings import IsolationSettings
from llenvs_ray.runtimes.isolation.spawner import ProcessSpawner
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.linux.confinement import open_regular

type HelperReply = tuple[int | None, bytes]
_CHUNK = 2**16


@cache
def shared_inotify() -> int:
    """The fork server opens one instance for all helpers, because a user may have only 128."""
    return kernel.open_inotify()


def serve(link: Link, settings: IsolationSettings) -> None:
    """A request to the fork server, which lasts until the engine hangs up."""
    stream = link.connection.makefile("rwb")
    try:
        helper = GradingHelper(settings, link.connection, stream)
    except OSError as error:
        _send(stream, {"error": str(error), "is_outside": True})
        return
    _answer(stream, helper.open, {})
    for line in stream:
        method, arguments = json.loads(line)
        _answer(stream, getattr(helper, method), arguments)


class GradingHelper:
    """Each public method is a request."""

    def __init__(self, settings: IsolationSettings, connection: socket.socket, stream: BufferedRWPair) -> None:
        self._connection, self._stream = connection, stream
        self._mounts = PrivateMounts(settings.folder, settings.shows_tests, shared_inotify())
        self._spawner = ProcessSpawner(settings)
        self._spawner.enter_container()
        self._output, self._output_end = os.pipe()
        os.set_blocking(self._output, False)
        os.fchmod(self._output_end, 0o666)  # A program of any user must be able to open its own /dev/stdout.
        self._exits, wakeup = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup)

    def open(self) -> HelperReply:
        try:
            self._mounts.pin()
            self._mounts.enter()
        except OSError:
            self._spawner.enter_container()
            self._mounts.unpin()
            raise
        return 0, b""

    def execute(
        self, argv: list[str], user: str, cwd: str, env: dict[str, str], timeout: float, limit: int
    ) -> HelperReply:
        """Run a program. Return its status, or None at the timeout, and the first `limit` bytes of its output."""
        pid, output = self._spawner.start(argv, user, cwd, env, self._output_end), bytearray()
        connection, deadline = self._connection.fileno(), time.monotonic() + timeout
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            left = deadline - time.monotonic()
            ready = select.select([self._output, self._exits, connection], [], [], max(left, 0))[0]
            if left <= 0 or connection in ready:  # The engine sends nothing meanwhile, so it has hung up.
                os.kill(pid, signal.SIGKILL)
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                return None, bytes(output)
            _read_available(self._exits)
            output += _read_available(self._output)[: limit - len(output)]
        output += _read_available(self._output)[: limit - len(output)]
        status = os.waitstatus_to_exitcode(ended[1])
        return status if status >= 0 else 128 - status, bytes(output)

    def unpack(self, target: str, size: int) -> HelperReply:
        """Extract the tar archive of `size` bytes that follows the request."""
        content: Any = _LimitedReader(self._stream, size)
        try:
            with self._spawner.as_container_root(), tarfile.open(fileobj=content, mode="r|") as archive:
                os.makedirs(target, exist_ok=True)
                archive.extractall(target, numeric_owner=True, filter=_clear_member_path)
        finally:
            while content.read(_CHUNK):
                pass
        return 0, b""

    def read(self, path: str, count: int) -> HelperReply:
        """Return the start of a regular file, or its end for a negative count. Status 1 means no such file."""
        with suppress(OSError), self._spawner.as_container_root(), open_regular(path) as file:
            if count < 0:
                file.seek(max(os.fstat(file.fileno()).st_size + count, 0))
            return 0, file.read(abs(count))
        return 1, b""

    def make_executable(self, path: str) -> HelperReply:
        with self._spawner.as_container_root():
            os.chmod(path, os.stat(path).st_mode | 0o111)
        return 0, b""

    def close(self) -> HelperReply:
        """End the verifier's processes and undo the mounts. Status 1 means that the mounts were moved meanwhile."""
        stayed, ended = self._mounts.stayed_in_place(), self._spawner.end_processes()
        self._spawner.enter_container()
        self._mounts.unpin()
        if not ended:
            raise OSError("a process of the tests does not end")
        return int(not stayed), b""


class _LimitedReader:
    def __init__(self, stream: BufferedRWPair, size: int) -> None:
        self._stream, self._left = stream, size

    def read(self, size: int) -> bytes:
        data = self._stream.read(min(size, self._left))
        self._left -= len(data)
        return data


def _clear_member_path(member: tarfile.TarInfo, target: str) -> tarfile.TarInfo:
    """Remove whatever is at a tar member's path, so that the member replaces a link and is not written through it."""
    path = os.path.join(target, member.name)
    if os.path.isdir(path) and not os.path.islink(path):
        if not member.isdir():
            shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
    return member


def _read_available(pipe: int) -> bytes:
    try:
        return os.read(pipe, 2**20)
    except BlockingIOError:
        return b""


def _answer(stream: BufferedRWPair, method: Callable[..., HelperReply], arguments: dict[str, Any]) -> None:
    try:
        status, content = method(**arguments)
    except (OSError, tarfile.TarError) as error:
        _send(stream, {"error": str(error)})
    else:
        _send(stream, {"status": status, "size": len(content)}, content)


def _send(stream: BufferedRWPair, header: dict[str, object], content: bytes = b"") -> None:
    stream.write(json.dumps(header).encode() + b"\n" + content)
    stream.flush()
