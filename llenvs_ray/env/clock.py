"""Measures the policy's time between two steps, without the engine's own work and a model server's outages."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext, suppress


class Clock:
    def __init__(self) -> None:
        self._since = time.monotonic()
        self._limit: tuple[asyncio.Timeout, float] | None = None
        self._pauses = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._since

    def restart(self, elapsed: float = 0) -> None:
        self._since = time.monotonic() - elapsed

    def refund(self, seconds: float) -> None:
        self._since += seconds
        self._set_alarm()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block's time out. A pause within a pause adds nothing."""
        began = time.monotonic()
        self._pauses += 1
        self._set_alarm()
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.refund(time.monotonic() - began)

    def until(self, seconds: float) -> AbstractAsyncContextManager[None]:
        """Return a context that cuts its block short, without an error, once this clock shows so many seconds."""
        return self._until(seconds) if math.isfinite(seconds) else nullcontext()

    @asynccontextmanager
    async def _until(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as alarm:
                self._limit = alarm, seconds
                self._set_alarm()
                yield
        except TimeoutError:
            if not alarm.expired():
                raise
        finally:
            self._limit = None

    def _set_alarm(self) -> None:
        if self._limit:
            alarm, seconds = self._limit
            with suppress(RuntimeError):  # The timeout has expired already.
                alarm.reschedule(None if self._pauses else asyncio.get_running_loop().time() + seconds - self.elapsed)
