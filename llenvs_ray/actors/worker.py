"""The actor: long-lived and async, playing several rollouts at once, each in a container that it owns."""

import asyncio
import gc
import time
from contextlib import suppress
from pathlib import Path

from llenvs_ray.actors.agent import Setting
from llenvs_ray.actors.messages import Event, Fatal, Work
from llenvs_ray.actors.parcels import unpack
from llenvs_ray.actors.rollout import Attempt
from llenvs_ray.core.errors import LlenvsError
from llenvs_ray.policies.registry import PolicyCache

_RETRY_PAUSE = 1.0
_OBJECTS_PER_COLLECTION = 10_000
_IDLE_TURN, _MOST_LINGERING = 50e-6, 0.05
"""Seconds. A turn of the event loop that takes less had nothing to do."""


class Worker:
    def __init__(self, name: str, node: str, setting: Setting) -> None:
        setting.adopt()
        # Ray offers its workers to the OOM killer first. The rollout that took the memory would then go unscored.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("0")
        gc.freeze()  # Its imports stay for good, and need not be searched for garbage.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        self._name, self._node = name, node
        self._policies = PolicyCache()
        self._events: asyncio.Queue[Event | Exception] = asyncio.Queue()
        self._running: set[asyncio.Task[None]] = set()

    async def submit(self, place: tuple[int, int], *pieces: bytes) -> None:
        """`place` is its number among the actors, and how many there are."""
        self._policies.set_rank(*place)
        for work in unpack(pieces, self._name):
            task = asyncio.create_task(self._run(work))
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    async def poll(self) -> list[Event]:
        """Wait for an event, and return all that there are, in order."""
        taken = [await self._events.get()]
        await _until_idle()
        taken += [self._events.get_nowait() for _ in range(self._events.qsize())]
        if faults := [each for each in taken if isinstance(each, Exception)]:
            raise faults[0]
        return [each for each in taken if not isinstance(each, Exception)]

    async def stop(self) -> None:
        """End the rollouts, each of which then removes its container."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _run(self, work: Work) -> None:
        if work.attempt > 1:
            await asyncio.sleep(_RETRY_PAUSE * min(work.attempt - 1, 2))
        try:
            attempt = Attempt(work, self._policies.for_rollout(work.policy), self._node, self._events.put_nowait)
            self._events.put_nowait(await attempt.run())
        except LlenvsError as error:
            self._events.put_nowait(Fatal(error))
        except Exception as error:  # A fault of the engine. Unreported, it would leave the job waiting for ever.
            self._events.put_nowait(error)


async def _until_idle() -> None:
    """An actor that computes all the time has no use for more work yet, and a later report saves calls to Ray."""
    deadline = time.monotonic() + _MOST_LINGERING
    while (began := time.monotonic()) < deadline:
        await asyncio.sleep(0)
        await asyncio.sleep(0)  # One to hand a reply over, and one to act on it.
        if time.monotonic() - began < 2 * _IDLE_TURN:
            return
