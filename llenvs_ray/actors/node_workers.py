"""The workers of one node. A worker that dies is replaced, and its attempts are reported as lost."""

import asyncio
import pickle
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llenvs_ray.actors.calls import actor_on, kill
from llenvs_ray.actors.events import (
    Assignment,
    AttemptCancelled,
    AttemptFinished,
    AttemptLost,
    Emit,
    Event,
    RequestFailed,
)
from llenvs_ray.actors.node_manager import WorkerEnv
from llenvs_ray.actors.nodes import RayNode
from llenvs_ray.actors.transport import Packer, SharedPickles, pickle_user_code
from llenvs_ray.actors.worker import Worker
from llenvs_ray.core.errors import ActorLostError, LlenvsError, MachineError
from llenvs_ray.env.caller import Answer
from llenvs_ray.env.weights import Weights
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.sandbox.prepared_task import PreparedTask

_MAX_DEATHS_IN_A_ROW = 5
_STOP_SECONDS = 30


@dataclass(eq=False)
class WorkerHandle:
    name: str
    """The owner of the worker's containers, by which they are removed if it dies."""
    actor: Any
    packer: Packer
    running: set[int] = field(default_factory=set)
    """The tickets that it was given and has not reported as ended."""
    unsent: list[Assignment] = field(default_factory=list)
    to_cancel: list[int] = field(default_factory=list)
    has_mail: asyncio.Event = field(default_factory=asyncio.Event)
    awaiting_images: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    has_cancelled: bool = False

    def post(self, assignment: Assignment) -> None:
        self.unsent.append(assignment)
        self.has_mail.set()


@dataclass
class NodeWorkers:
    node: RayNode
    worker_env: WorkerEnv
    runtimes: Mapping[str, Runtime]
    pickles: SharedPickles
    reap: Callable[[str], Awaitable[object]]
    """Removes the containers of the worker with that name."""
    share_images: Callable[[PreparedTask], list[asyncio.Task[None]]] | None
    """Returns the exports of a task's images that the node must wait for. None for the driver's own node."""
    emit: Emit
    weights: Weights
    first_rank: int = 0
    n_workers_in_cluster: int = 1
    handles: list[WorkerHandle] = field(default_factory=list)
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)
    _failure: asyncio.Future[None] = field(default_factory=asyncio.Future)
    _lost: set[int] = field(default_factory=set)
    """The tickets of dead workers, until their containers are gone."""

    def grow_to(self, count: int) -> None:
        for index in range(len(self.handles), count):
            self.handles.append(self._start_worker())
            self._in_background(self._supervise(index))

    def submit(self, assignments: Sequence[Assignment]) -> None:
        for assignment in assignments:
            handle = min(self.handles, key=lambda handle: len(handle.running))
            handle.running.add(assignment.ticket)
            if exports := self.share_images and self.share_images(assignment.request.prepared):
                waiting = self._in_background(self._post_when_shared(handle, assignment, exports))
                handle.awaiting_images[assignment.ticket] = waiting
            else:
                handle.post(assignment)

    def cancel(self, ticket: int) -> None:
        for handle in self.handles:
            if waiting := handle.awaiting_images.pop(ticket, None):
                waiting.cancel()
                handle.running.remove(ticket)
                asyncio.get_running_loop().call_soon(self.emit, [AttemptCancelled(ticket)])
            elif ticket in handle.running:
                handle.has_cancelled = True
                handle.to_cancel.append(ticket)
                handle.has_mail.set()

    def answer(self, ticket: int, step: int, answer: Answer) -> None:
        for handle in self.handles:
            if ticket in handle.running:
                handle.actor.answer.remote(ticket, step, pickle.dumps(answer))

    async def set_weights(self, weights: Weights) -> None:
        """A worker that dies meanwhile asks no model, and its successor gets the weights with its first work."""
        self.weights = weights
        await asyncio.gather(*(h.actor.set_weights.remote(weights) for h in self.handles), return_exceptions=True)

    @property
    def unfinished(self) -> set[int]:
        return self._lost.union(*(handle.running for handle in self.handles))

    async def until_failure(self) -> None:
        """Raise when the node can go on no longer."""
        await self._failure

    def silence(self) -> None:
        """Send nothing more, and emit no more events."""
        for task in self._tasks:
            task.cancel()

    async def stop(self, *, gently: bool) -> None:
        """Kill the workers. If `gently`, those that may have containers first get time to remove them."""
        await asyncio.gather(*(self._stop(h, gently and bool(h.running or h.has_cancelled)) for h in self.handles))

    async def _stop(self, handle: WorkerHandle, clear_up: bool) -> None:
        import ray

        if clear_up:
            with suppress(TimeoutError, ray.exceptions.RayError):
                await asyncio.wait_for(handle.actor.stop.remote(), _STOP_SECONDS)
        await kill(handle.actor)
        if clear_up:
            with suppress(TimeoutError, ray.exceptions.RayError, LlenvsError):
                await asyncio.wait_for(self.reap(handle.name), _STOP_SECONDS)

    def _start_worker(self) -> WorkerHandle:
        name = f"a{secrets.token_hex(3)}"
        actor = actor_on(self.node.id, Worker, name, self.node.name, self.worker_env, pickle_user_code(self.runtimes))
        return WorkerHandle(name, actor, Packer(self.pickles))

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task

    async def _supervise(self, index: int) -> None:
        """Pass on the events of one worker, and of each worker that takes its place."""
        import ray

        deaths = 0
        while True:
            handle = self.handles[index]
            sending = self._in_background(self._send(handle, index))
            try:
                while True:
                    self._pass_on(handle, pickle.loads(await handle.actor.poll.remote()))
                    deaths = 0
            except ray.exceptions.RayActorError as error:
                if (deaths := deaths + 1) >= _MAX_DEATHS_IN_A_ROW:
                    raise MachineError(f"Actors keep dying: {error}") from error
            sending.cancel()
            await kill(handle.actor)  # It may only be out of reach.
            self.handles[index] = self._start_worker()
            for waiting in handle.awaiting_images.values():
                waiting.cancel()
            self._lost |= handle.running
            await self.reap(handle.name)
            self._lost -= handle.running
            self.emit([AttemptLost(ticket, ActorLostError("The actor died.")) for ticket in sorted(handle.running)])

    async def _send(self, handle: WorkerHandle, index: int) -> None:
        """Send one message at a time, because Ray keeps no order among the calls to an async actor."""
        import ray

        while await handle.has_mail.wait():
            handle.has_mail.clear()
            (assignments, cancel), handle.unsent, handle.to_cancel = (handle.unsent, handle.to_cancel), [], []
            pieces, failures = handle.packer.pack(assignments)
            self._pass_on(handle, failures)
            try:
                rank = self.first_rank + index, self.n_workers_in_cluster
                await handle.actor.submit.remote(rank, self.weights, cancel, *pieces)
            except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError):
                await kill(handle.actor)  # If it was only out of reach, its attempts would otherwise never end.
                return

    async def _post_when_shared(
        self, handle: WorkerHandle, assignment: Assignment, exports: list[asyncio.Task[None]]
    ) -> None:
        try:
            await asyncio.gather(*map(asyncio.shield, exports))
        except LlenvsError as error:
            handle.running.remove(assignment.ticket)
            self.emit([RequestFailed(assignment.ticket, error)])
        else:
            handle.post(assignment)
        del handle.awaiting_images[assignment.ticket]

    def _pass_on(self, handle: WorkerHandle, events: Sequence[Event]) -> None:
        for number, event in enumerate(events):
            match event:
                case RequestFailed(_, MachineError() as error) if not self.node.is_own:
                    self.emit(events[:number])
                    raise error  # The node is left out, and the request is tried on another.
                case AttemptFinished(ticket) | AttemptCancelled(ticket) | RequestFailed(ticket):
                    handle.running.remove(ticket)
        if events:
            self.emit(events)
