"""Helpers for running coroutines so that a failure or a cancellation leaves nothing half done."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any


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


def start_eagerly[T](work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run `work` as a task, at once and up to its first wait. Work that never waits costs no turn of the loop."""
    return asyncio.Task(work, loop=asyncio.get_running_loop(), eager_start=True)


async def uninterrupted(work: Coroutine[Any, Any, None]) -> None:
    """Run `work` to its end even if the caller is cancelled meanwhile, and only then let the cancellation go on."""
    task = start_eagerly(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
