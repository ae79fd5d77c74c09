"""A process's standard streams as three FIFOs, with no other process in between."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any


class FifoPipe:
    def __init__(self, parent: Path) -> None:
        """`parent` may be in a container, so no symbolic link is followed below it."""
        self.folder = Path(tempfile.mkdtemp(prefix=".llenvs-", dir=parent))
        self._waiting: set[asyncio.Future[None]] = set()
        folder = os.open(self.folder, os.O_DIRECTORY | os.O_NOFOLLOW)

        def make(number: int, mode: int) -> int:
            os.mkfifo(str(number), dir_fd=folder)
            return os.open(str(number), mode | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)

        try:  # Our ends are opened first, so that neither side waits for the other.
            self._input, self._outputs = make(0, os.O_RDWR), {number: make(number, os.O_RDONLY) for number in (1, 2)}
        finally:
            os.close(folder)

    def finish_handover(self) -> None:
        """Call this once the process has opened its ends. From then on, a write fails when the reader is gone."""
        writing = os.open(f"/proc/self/fd/{self._input}", os.O_WRONLY | os.O_NONBLOCK)
        os.close(self._input)
        self._input = writing
        shutil.rmtree(self.folder, ignore_errors=True)

    async def read(self) -> tuple[int, bytes]:
        loop = asyncio.get_running_loop()
        while self._outputs:
            await self._until(loop.add_reader, loop.remove_reader, *self._outputs.values())
            # Stream 2 carries the terminal's output. It is read last, so that a flood there delays no reply.
            for stream, descriptor in self._outputs.items():
                try:
                    if data := os.read(descriptor, 2**16):
                        return stream, data
                except BlockingIOError:
                    continue
                raise EOFError
        raise EOFError

    async def write(self, data: bytes) -> None:
        loop, rest = asyncio.get_running_loop(), memoryview(data)
        while rest:
            if not self._outputs:
                raise BrokenPipeError
            try:
                rest = rest[os.write(self._input, rest) :]
            except BlockingIOError:
                await self._until(loop.add_writer, loop.remove_writer, self._input)

    def close(self) -> None:
        loop, outputs, self._outputs = asyncio.get_running_loop(), self._outputs, {}
        for descriptor in (self._input, *outputs.values()) if outputs else ():
            loop.remove_reader(descriptor)
            loop.remove_writer(descriptor)
            os.close(descriptor)
        for waiting in self._waiting:
            _wake(waiting)

    async def _until(self, watch: Callable[..., object], unwatch: Callable[[int], object], *descriptors: int) -> None:
        self._waiting.add(ready := asyncio.get_running_loop().create_future())
        for descriptor in descriptors:
            watch(descriptor, _wake, ready)
        try:
            await ready
        finally:
            self._waiting.discard(ready)
            for descriptor in descriptors if self._outputs else ():  # After `close`, the numbers may be in use again.
                unwatch(descriptor)


async def start_with_pipe(parent: Path, start: Callable[[str], Awaitable[object]]) -> FifoPipe:
    """Make a pipe and call `start` with its folder. `start` returns once its process has opened the other ends."""
    pipe = FifoPipe(parent)
    try:
        try:
            await start(str(pipe.folder))
        finally:
            pipe.finish_handover()
    except BaseException:
        pipe.close()
        raise
    return pipe


def open_process_ends(folder: str, stack: ExitStack) -> dict[str, Any]:
    """Open the process's ends of a `FifoPipe`, as arguments for `Popen`. Raise `OSError` if its owner is gone."""
    ends = {}
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        ends[name] = os.open(f"{folder}/{number}", os.O_NONBLOCK | (os.O_WRONLY if number else os.O_RDONLY))
        stack.callback(os.close, ends[name])
        os.set_blocking(ends[name], True)
    return ends


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
