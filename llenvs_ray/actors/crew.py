"""One node's actors. A dead one's work comes back as failures, and it is replaced."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llenvs_ray.actors.agent import Setting
from llenvs_ray.actors.calls import actor_on, kill
from llenvs_ray.actors.messages import Emit, Event, Fatal, Finished, Work, failure
from llenvs_ray.actors.parcels import Packer
from llenvs_ray.actors.worker import Worker
from llenvs_ray.core.errors import ActorLostError, JobError, LlenvsError, MachineError
from llenvs_ray.runtimes.base import Runtime

_DEATHS_WITHOUT_NEWS = 5
_STOP_SECONDS = 30


@dataclass
class Seat:
    name: str = ""
    actor: Any = None
    running: dict[str, Work] = field(default_factory=dict)
    place: tuple[int, int] = (0, 1)


@dataclass
class Crew:
    node_id: str
    node_name: str
    setting: Setting
    runtimes: Mapping[str, Runtime]
    reap: Callable[[str], Awaitable[object]]
    before_sending: Callable[[Sequence[Work]], Awaitable[None]]
    emit: Emit
    packer: Packer
    seats: list[Seat] = field(default_factory=list)
    _sending: set[asyncio.Task[None]] = field(default_factory=set)
    _lost: list[Work] = field(default_factory=list)
    """Those of dead actors, until their containers are gone."""

    def hire(self, count: int) -> None:
        self.seats = [Seat() for _ in range(count)]
        for seat in self.seats:
            self._fill(seat)

    async def work(self) -> None:
        """Raises when the node can go on no longer."""
        watchers = [asyncio.create_task(self._watch(seat)) for seat in self.seats]
        try:
            await asyncio.gather(*watchers)
        finally:
            for task in (*watchers, *self._sending):
                task.cancel()

    def submit(self, works: Sequence[Work]) -> None:
        batches: dict[int, list[Work]] = {}
        for work in works:
            number = min(range(len(self.seats)), key=lambda number: len(self.seats[number].running))
            self.seats[number].running[work.spec.rollout_id] = work
            batches.setdefault(number, []).append(work)
        for number, batch in batches.items():
            seat = self.seats[number]
            self._sending.add(task := asyncio.create_task(self._send(seat, seat.actor, batch)))
            task.add_done_callback(self._sending.discard)

    @property
    def unfinished(self) -> list[Work]:
        return [*self._lost, *(work for seat in self.seats for work in seat.running.values())]

    async def dismiss(self, *, gently: bool) -> None:
        await asyncio.gather(*(self._dismiss(seat, gently) for seat in self.seats))

    async def _dismiss(self, seat: Seat, gently: bool) -> None:
        import ray

        if seat.running and gently:
            with suppress(TimeoutError, ray.exceptions.RayError):
                await asyncio.wait_for(seat.actor.stop.remote(), _STOP_SECONDS)
        await kill(seat.actor)
        if seat.running and gently:
            with suppress(TimeoutError, ray.exceptions.RayError, LlenvsError):
                await asyncio.wait_for(self.reap(seat.name), _STOP_SECONDS)

    async def _send(self, seat: Seat, actor: Any, batch: list[Work]) -> None:
        import ray

        try:
            await self.before_sending(batch)
            await actor.submit.remote(seat.place, *self.packer.pack(batch, self.runtimes))
        except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError):
            await kill(actor)  # It may only have been out of reach, and its seat must not wait for this batch.
        except LlenvsError as error:
            self.emit([Fatal(error)])
        except Exception as error:
            cause = str(error).strip().splitlines()[-1]
            self.emit([Fatal(JobError(f"A function or object of yours cannot be pickled for an actor: {cause}"))])

    def _fill(self, seat: Seat) -> None:
        seat.name, seat.running = f"a{secrets.token_hex(3)}", {}
        seat.actor = actor_on(self.node_id, Worker, seat.name, self.node_name, self.setting)

    async def _watch(self, seat: Seat) -> None:
        import ray

        deaths = 0
        while True:
            try:
                events = await seat.actor.poll.remote()
            except ray.exceptions.RayActorError as error:
                if (deaths := deaths + 1) >= _DEATHS_WITHOUT_NEWS:
                    raise MachineError(f"Actors keep dying: {error}") from error
                await kill(seat.actor)  # It may only be out of reach.
                await self._replace(seat)
            else:
                deaths = 0
                self._pass_on(seat, events)

    async def _replace(self, seat: Seat) -> None:
        name, lost = seat.name, list(seat.running.values())
        self._lost += lost
        self._fill(seat)
        await self.reap(name)
        self._lost = [work for work in self._lost if all(work is not each for each in lost)]
        self.emit([failure(work.spec, ActorLostError("The actor died."), work.attempt) for work in lost])

    def _pass_on(self, seat: Seat, events: list[Event]) -> None:
        passed: list[Event] = []
        try:
            for event in events:
                match event:
                    case Fatal(MachineError() as error):
                        raise error
                    case Finished(rollout):
                        del seat.running[rollout.spec.rollout_id]
                passed.append(event)
        finally:
            self.emit(passed)
