"""Calls to Ray. Some block for ever once the head is gone, so they must hold up neither the loop nor the exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

from llenvs_ray.actors.cluster import is_connected
from llenvs_ray.core.errors import MachineError


async def in_daemon_thread[T](call: Callable[[], T]) -> T:
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def kill(actor: Any) -> None:
    import ray

    # At the program's exit no thread can start, which is a `RuntimeError`. Ray then ends the actors by itself.
    with suppress(TimeoutError, RuntimeError, ray.exceptions.RayError):
        if is_connected():
            await asyncio.wait_for(in_daemon_thread(lambda: ray.kill(actor)), 5)


def require_connection() -> None:
    """After the program's own `ray.shutdown()`, a call to Ray would silently start a new one, open to the network."""
    if not is_connected():
        raise MachineError("Ray was shut down while the engine was using it.")


def actor_on(node_id: str, kind: type, *arguments: object) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    require_connection()
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return _remote(kind).options(num_cpus=0, enable_task_events=False, scheduling_strategy=there).remote(*arguments)


@cache
def _remote(kind: type) -> Any:
    """Wrap each class only once, because Ray sends every new wrapper to the head."""
    import ray

    return ray.remote(kind)
