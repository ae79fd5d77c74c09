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

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._since

    def restart(self, elapsed: float = 0) -> None:
        self._since = time.monotonic() - elapsed

    def refund(self, seconds: float) -> None:
        self._since += seconds
        self._set_alarm(True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        self._set_alarm(False)
        try:
            yield
        finally:
            self.refund(time.monotonic() - began)

    def until(self, seconds: float) -> AbstractAsyncContextManager[None]:
        """Return a context that cuts its block short, without an error, once this clock shows so many seconds."""
        return self._until(seconds) if math.isfinite(seconds) else nullcontext()

    @asynccontextmanager
    async def _until(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as alarm:
                self._limit = alarm, seconds
                self._set_alarm(True)
                yield
        except TimeoutError:
            if not alarm.expired():
                raise
        finally:
            self._limit = None

    def _set_alarm(self, on: bool) -> None:
        if self._limit:
            alarm, seconds = self._limit
            with suppress(RuntimeError):  # The timeout has expired already.
                alarm.reschedule(asyncio.get_running_loop().time() + seconds - self.elapsed if on else None)
