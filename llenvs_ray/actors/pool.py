"""The actors, as a fixed number of container slots. A dead actor's work comes back as failures, and it is replaced."""

import asyncio
import itertools
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from llenvs_ray.actors import cluster
from llenvs_ray.actors.messages import Event, Fatal, Finished, Work, failure
from llenvs_ray.actors.worker import Worker
from llenvs_ray.core.errors import ActorLostError, LlenvsError, MachineError
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.snapshots.store import SnapshotStore

SLOTS_PER_ACTOR = 16
"""An actor costs far more than a container, and spends most of its time waiting."""
_DEATHS_WITHOUT_NEWS = 5


@dataclass
class _Seat:
    slots: int
    actor: Any = None
    running: dict[str, Work] = field(default_factory=dict)

    @property
    def free(self) -> int:
        return self.slots - len(self.running) if self.actor else 0


class RayPool:
    def __init__(self, runtime: Runtime, store: SnapshotStore, environ: dict[str, str], capacity: int) -> None:
        self._runtime, self._store, self._environ = runtime, store, environ
        count = math.ceil(capacity / SLOTS_PER_ACTOR)
        self._seats = [_Seat(len(range(number, capacity, count))) for number in range(count)]
        self._names = (f"a{number}" for number in itertools.count())

    @property
    def free(self) -> int:
        return sum(seat.free for seat in self._seats)

    def submit(self, works: Sequence[Work]) -> None:
        batches: dict[int, list[Work]] = {}
        for work in works:
            number = max(range(len(self._seats)), key=lambda number: self._seats[number].free)
            self._seats[number].running[work.planned.rollout_id] = work
            batches.setdefault(number, []).append(work)
        for number, batch in batches.items():
            self._seats[number].actor.submit.remote(batch)

    @asynccontextmanager
    async def running(self, address: str | None, emit: Callable[[Sequence[Event]], None]) -> AsyncIterator[None]:
        """Ray starts in the background. `emit` gets the events, and is also called whenever slots open."""
        connecting = asyncio.create_task(
            asyncio.to_thread(cluster.connect, address, len(self._seats), self._runtime.short_folder)
        )
        keepers = [asyncio.create_task(self._keep(seat, connecting, emit)) for seat in self._seats]
        try:
            yield
        finally:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.gather(connecting, *keepers, return_exceptions=True)
            import ray

            for seat in self._seats:
                if seat.actor:
                    ray.kill(seat.actor)
            ray.shutdown()

    async def _keep(self, seat: _Seat, connecting: asyncio.Task[None], emit: Callable[[Sequence[Event]], None]) -> None:
        try:
            await asyncio.shield(connecting)
            await self._fill(seat, emit)
        except LlenvsError as error:
            emit([Fatal(error)])
        except Exception as error:
            emit([Fatal(MachineError(f"An actor failed: {error}"))])

    async def _fill(self, seat: _Seat, emit: Callable[[Sequence[Event]], None]) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # The runtime's sockets and mounts are on this node.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actors = ray.remote(Worker).options(num_cpus=0, scheduling_strategy=here)
        deaths = 0
        while True:
            name = next(self._names)
            seat.actor = actors.remote(name, self._store, self._environ)
            emit([])
            try:
                while True:
                    events = await seat.actor.poll.remote()
                    deaths = 0
                    for event in events:
                        if isinstance(event, Finished):
                            del seat.running[event.rollout.planned.rollout_id]
                    emit(events)
            except ray.exceptions.RayActorError as error:
                dead, seat.actor = seat.actor, None
                ray.kill(dead)  # It may only be out of reach.
                if (deaths := deaths + 1) >= _DEATHS_WITHOUT_NEWS:
                    raise MachineError(f"Actors keep dying: {error}") from error
            await self._runtime.reap(name)
            lost, seat.running = seat.running.values(), {}
            emit([failure(work.planned, ActorLostError("The actor died."), work.attempt) for work in lost])
