"""Running coroutines side by side."""

import asyncio
from collections.abc import Awaitable, Iterable


async def gather_or_cancel[T](awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but after the first exception the rest are cancelled and awaited before it is raised."""
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        if futures:
            done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_EXCEPTION)
            for future in done:
                future.result()
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()
        await asyncio.gather(*futures, return_exceptions=True)
