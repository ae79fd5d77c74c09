"""The engine's end of the held channel: one exec per container, down which everything else goes.

`channel.sh` states the protocol. Arguments travel as fields and are never parsed as shell. Use one request at a time.
"""

import asyncio
import os
import secrets
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import IO, BinaryIO, Literal, Self

from llenvs_ray.core.errors import ContainerDestroyedError, RolloutError
from llenvs_ray.core.files import script_text, tar_of
from llenvs_ray.runtimes import procfs
from llenvs_ray.runtimes.base import Container, HostHandle, Pipe, users_script
from llenvs_ray.sandbox.output import MAX_CHARS, Clip

ENGINE_DIR = "/dev/.llenvs"
# Takes empty fields, a length, and a script of that length. Snapshots hold this, so it must stay as it is.
_LOADER = 'until [[ $_size ]]; do read -r -d "" _size || exit; done; read -r -N "$_size" _llenvs; eval "$_llenvs"'
_BOOTSTRAP = ("bash", "-c", _LOADER, "llenvs-ray-channel")
_SCRIPTS = ("limits.sh", "surroundings.sh", "channel.sh")
_REQUEST_TIMEOUT = 120
_LOOK_SECONDS = 1
"""While a reply is awaited, this often the engine looks whether the other end was stopped."""
_NO_PROCESSES_LEFT = 75
_PACK_SECONDS = 600
_MAX_ARGUMENT_BYTES = 100_000
"""The kernel allows 128 KiB in one argument of a program."""
type Packed = Literal["directory", "file"] | None
_PACKED: dict[str, Packed] = {"0": "directory", "3": "file"}


class ChannelClosedError(RolloutError):
    """The process at the other end is gone, or does not answer. `Sandbox` finds out why."""

    code = "container_unreachable"


class Reply:
    """What a stream carries up to the end mark of one nonce: from its begin mark on, or from now if `begun`."""

    def __init__(self, output: Clip | None = None, *, begun: bool = False) -> None:
        self.nonce = secrets.token_hex(8)
        self.output = output or Clip(MAX_CHARS)
        self.shell_pid = ""
        """Of the shell that printed the begin mark, which may be one that an earlier step started."""
        self._mark = f"\x1b]777;{self.nonce};".encode()
        self._begun = begun
        self._pending = b""
        self._status: str | None = None
        self._ended = False
        self._waiter: asyncio.Future[None] | None = None

    def feed(self, data: bytes) -> None:
        self._pending += data
        while not self._ended:
            start = self._pending.find(self._mark)
            self._take(max(len(self._pending) - len(self._mark), 0) if start < 0 else start)
            word, bell, rest = self._pending[len(self._mark) :].partition(b"\a")
            if start < 0 or not bell:
                return
            self._pending = rest
            if word.startswith(b"begin"):
                self._begun, self.shell_pid = True, word.removeprefix(b"begin").decode(errors="replace")
            elif self._begun or word == b"gone":
                self._status = word.decode(errors="replace")
                self.abort()
        self._pending = b""

    def abort(self) -> None:
        self._ended = True
        self._wake()

    async def status(self, timeout: float) -> str | None:
        """The end mark's word, or None after `timeout`. Waiting can be taken up again."""
        if not self._ended:
            loop = asyncio.get_running_loop()
            self._waiter, alarm = loop.create_future(), loop.call_later(timeout, self._wake)
            try:
                await self._waiter
            finally:
                alarm.cancel()
        if self._ended and self._status is None:
            raise ChannelClosedError("The channel into the container closed.")
        return self._status

    def finish(self) -> Clip:
        """The output so far, with the last bytes that were held back in case they began a mark."""
        self._take(len(self._pending))
        self.abort()
        return self.output

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _take(self, count: int) -> None:
        if self._begun:
            self.output.add(self._pending[:count])
        self._pending = self._pending[count:]


class _Spool(Clip):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(0)
        self._file = file

    def add(self, data: bytes) -> None:
        self._file.write(data)


class Channel:
    def __init__(self, pipe: Pipe, host_handle: HostHandle | None = None) -> None:
        self._pipe, self._on_host, self._is_closed = pipe, host_handle, False
        self._replies: dict[int, Reply] = {}
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, container: Container) -> Self:
        channel = cls(await container.attach(_BOOTSTRAP), container.host_handle)
        try:
            await channel._write(_greeting())
            status, missing = await channel.call("hello")
            if status:
                raise ContainerDestroyedError(f"the container has no `{missing.decode()}`")
        except BaseException:
            channel.close()
            raise
        return channel

    async def call(self, *request: str | bytes, payload: bytes = b"") -> tuple[int, bytes]:
        """Call a function of `channel.sh`, for its status and output."""
        reply = await self._send(request, Reply(begun=True), payload)
        return int(await self._answer(reply)), bytes(reply.output)

    async def pack(self, path: str, limit: int, exclude: Sequence[str], file: BinaryIO) -> Packed:
        """Write at most `limit` bytes to `file`: a file's content, or a directory's as a tar archive."""
        request = ["pack", path, str(limit), *(f"--exclude={pattern}" for pattern in exclude)]
        reply = await self._send(request, Reply(_Spool(file), begun=True))
        return _PACKED.get(await self._answer(reply, _PACK_SECONDS))

    async def execute(
        self,
        argv: Sequence[str],
        *,
        timeout: float,
        user: str = "0",
        cwd: str = "/",
        env: Mapping[str, str] | None = None,
        output: Clip | None = None,
    ) -> tuple[int | None, Clip]:
        """Run a program with both its streams as one. At the timeout it is killed, and the status is None."""
        assignments = [f"{name}={value}" for name, value in (env or {}).items()]
        reply = await self._send(
            ["run", f"{max(timeout, 0.001):.3f}", user, cwd, *assignments, "--", *argv], Reply(output, begun=True)
        )
        status, _, unsettled = (await self._answer(reply, timeout)).partition(" ")
        if unsettled or status == "destroyed":
            await self.check_intact()  # This also takes the channel from what was left running, and drops its output.
        return int(status) if status.isdigit() else None, reply.output

    async def check_intact(self) -> None:
        status, _ = await self.call("intact")
        if status == _NO_PROCESSES_LEFT:
            raise ContainerDestroyedError("it has as many processes as it may, and can start no other")
        if status:
            raise ContainerDestroyedError("the shell, or something that it takes to run a command, is gone")

    async def upload(self, source: Path, target: str) -> tuple[int, bytes]:
        with await asyncio.to_thread(tar_of, {path.name: path for path in source.iterdir()}) as archive:
            return await self.unpack(archive, target)

    async def unpack(self, archive: IO[bytes], target: str) -> tuple[int, bytes]:
        """Extract a tar archive of any size into the directory `target`."""
        reply = await self._send(["upload", target, str(archive.seek(0, os.SEEK_END))], Reply(begun=True))
        archive.seek(0)
        while chunk := archive.read(2**20):
            await self._write(chunk)
        return int(await self._answer(reply)), bytes(reply.output)

    async def hand_over(self, content: bytes) -> str:
        """Put bytes in a file that every user can read, in place of the last ones. Returns its path."""
        if (await self.call("receive", "handed", str(len(content)), payload=content))[0]:
            raise ContainerDestroyedError("the engine cannot write to /dev")
        return f"{ENGINE_DIR}/handed"

    async def fit_in_argument(self, command: str) -> str:
        """Return `command`, or if it is too long for `bash -c`, a short command that runs it from a file."""
        encoded = command.encode(errors="replace")
        return command if len(encoded) <= _MAX_ARGUMENT_BYTES else f'eval "$(<{await self.hand_over(encoded)})"'

    def watch_pane(self, reply: Reply) -> None:
        self._expect(2, reply)

    @property
    def closed(self) -> bool:
        return self._is_closed or self._reader.done()

    def close(self) -> None:
        self._is_closed = True
        self._reader.cancel()
        self._pipe.close()

    async def _send(self, request: Sequence[str | bytes], reply: Reply, payload: bytes = b"") -> Reply:
        fields = [f.encode(errors="replace") if isinstance(f, str) else f for f in (reply.nonce, *request)]
        if b"\0" in (joined := b"".join(fields)):
            raise ValueError("a command, path or variable cannot hold a NUL character")
        self._expect(1, reply)
        lengths = b" ".join([b"%d" % len(field) for field in fields])
        await self._write(b"%d\0%s;%s%s" % (len(lengths) + 1 + len(joined), lengths, joined, payload))
        return reply

    async def _answer(self, reply: Reply, work_seconds: float = 0) -> str:
        """The wait is counted in looks, so that time in which this process was suspended is no part of it."""
        looks, watcher = 0, procfs.StopWatcher(self._on_host)
        while (word := await reply.status(_LOOK_SECONDS)) is None:
            looks += 1
            if await watcher.stays_stopped() or looks * _LOOK_SECONDS >= work_seconds + _REQUEST_TIMEOUT:
                self.close()
                raise ChannelClosedError(f"The container gave no answer in {looks * _LOOK_SECONDS} s.")
        return word

    def _expect(self, stream: int, reply: Reply) -> None:
        self._replies[stream] = reply
        if self.closed:
            reply.abort()

    async def _write(self, data: bytes) -> None:
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT):
                await self._pipe.write(data)
        except (ConnectionError, TimeoutError):
            raise ChannelClosedError("The channel into the container closed.") from None

    async def _read(self) -> None:
        try:
            while True:
                stream, data = await self._pipe.read()
                if reply := self._replies.get(stream):
                    reply.feed(data)
        except EOFError:
            for reply in self._replies.values():
                reply.abort()


@cache
def _greeting() -> bytes:
    script = "".join([users_script(), *(script_text(__package__, name) for name in _SCRIPTS)]).encode("ascii")
    return b"\0%d\0%s" % (len(script), script)
