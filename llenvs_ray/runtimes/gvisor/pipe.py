"""A process's standard streams as three FIFOs, whose other ends the keeper hands to `runsc`."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


class FifoPipe:
    def __init__(self, parent: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        for number in "012":
            os.mkfifo(self.folder / number)
        # Opened before the other ends are, so that neither side waits for the other.
        self._input = os.open(self.folder / "0", os.O_RDWR | os.O_NONBLOCK)
        self._outputs = {n: os.open(self.folder / str(n), os.O_RDONLY | os.O_NONBLOCK) for n in (1, 2)}
        self._waiting: set[asyncio.Future[None]] = set()

    def handed_over(self) -> None:
        """From here on, a write fails once the reader is gone."""
        try:
            writing = os.open(self.folder / "0", os.O_WRONLY | os.O_NONBLOCK)
            os.close(self._input)
            self._input = writing
        finally:
            shutil.rmtree(self.folder)

    async def read(self) -> tuple[int, bytes]:
        loop = asyncio.get_running_loop()
        while self._outputs:
            await self._until(loop.add_reader, loop.remove_reader, *self._outputs.values())
            # The pane's stream goes last, so that a flood there starves no reply.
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
            for descriptor in descriptors if self._outputs else ():  # Once closed, the numbers may be another's.
                unwatch(descriptor)


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
