"""Calls the async engine from synchronous code. Its event loop has a thread of its own, so this works in a notebook."""

import asyncio
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any

_CLEAR_UP_SECONDS = 90
_starting = threading.Lock()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="llenvs-ray", daemon=True).start()
    return loop


def wait[T](work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Run a coroutine and return its result. After Ctrl-C, it has cleared up by the time that this raises."""
    ended = threading.Event()

    async def run() -> T:
        try:
            return await work
        finally:
            ended.set()

    with _starting:
        loop = loop or _loop()
    future = asyncio.run_coroutine_threadsafe(run(), loop)
    try:
        return future.result()
    finally:
        if future.cancel():
            ended.wait(_CLEAR_UP_SECONDS)
