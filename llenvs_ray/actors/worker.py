"""The worker: a long-lived, async Ray actor that runs several requests at once, each in containers that it owns."""

import asyncio
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from llenvs_ray.actors.events import (
    Assignment,
    AttemptCancelled,
    AttemptFinished,
    CallerAsked,
    Event,
    Notice,
    RequestFailed,
    StateSaved,
    TokensUsed,
)
from llenvs_ray.actors.node_manager import WorkerEnv
from llenvs_ray.actors.transport import Unpacker
from llenvs_ray.core.errors import LlenvsError, MachineError
from llenvs_ray.core.garbage import collect_garbage_rarely
from llenvs_ray.env.caller import Answer, Prompt
from llenvs_ray.env.request import AttemptContext, AttemptResult
from llenvs_ray.env.weights import Weights, WeightsGate
from llenvs_ray.policies.registry import PolicyCache

_RETRY_PAUSE_SECONDS = 1.0
_IDLE_TURN_SECONDS = 50e-6
"""A turn of the event loop that takes less than this had nothing to do."""
_MAX_REPORT_DELAY_SECONDS = 0.05


class Worker:
    def __init__(self, name: str, node_name: str, worker_env: WorkerEnv, pickled_runtimes: bytes) -> None:
        """The runtimes can hold the user's code, which can only be unpickled once `worker_env` is applied."""
        worker_env.apply()
        # Ray offers its workers to the OOM killer first. The rollout that took the memory would then go unscored.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("0")
        collect_garbage_rarely()
        self._node_name, self._policies = node_name, PolicyCache()
        self._unpacker = Unpacker({kind: each.owned_by(name) for kind, each in pickle.loads(pickled_runtimes).items()})
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._running: dict[int, asyncio.Task[AttemptResult[object]]] = {}
        self._cancelled: set[int] = set()
        self._gate = WeightsGate()
        self._awaited: dict[tuple[int, int], asyncio.Future[Answer]] = {}
        """The answers that attempts wait for, by ticket and step."""

    async def submit(self, rank: tuple[int, int], weights: Weights, cancel: Sequence[int], *pieces: bytes) -> None:
        """Start the attempts in a packed message, and cancel others. `rank` is this worker's number and the total."""
        self._policies.set_rank(*rank)
        self._gate.update(weights)
        for unpacked in self._unpacker.unpack(pieces):
            if isinstance(unpacked, RequestFailed):
                self._events.put_nowait(unpacked)
            else:
                self._running[unpacked.ticket] = task = asyncio.create_task(self._run(unpacked))
                task.add_done_callback(partial(self._report_end, unpacked.ticket))
        self._cancel(cancel)

    async def answer(self, ticket: int, step: int, pickled: bytes) -> None:
        """An answer that comes after the policy's time is up is dropped."""
        if (awaited := self._awaited.get((ticket, step))) and not awaited.done():
            awaited.set_result(pickle.loads(pickled))

    async def set_weights(self, weights: Weights) -> None:
        """For a pause, return once no policy is choosing an action."""
        self._gate.update(weights)
        await self._gate.until_idle()

    async def poll(self) -> bytes:
        """Wait for an event, and return all that there are, in order. Python pickles them far faster than Ray does."""
        first = await self._events.get()
        await _until_idle()
        return pickle.dumps([first, *(self._events.get_nowait() for _ in range(self._events.qsize()))])

    async def stop(self) -> None:
        """Cancel every attempt, and wait until each has removed its containers."""
        self._cancel(list(self._running))
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _run(self, assignment: Assignment) -> AttemptResult[object]:
        ticket, attempt, request = assignment
        if attempt > 1:
            await asyncio.sleep(_RETRY_PAUSE_SECONDS * min(attempt - 1, 2))
        report = self._events.put_nowait
        context = AttemptContext(
            attempt,
            self._node_name,
            self._policies.for_rollout,
            on_state=lambda state: report(StateSaved(ticket, replace(state, parent=None))),
            on_tokens=lambda tokens: report(TokensUsed(ticket, tokens)),
            notify=lambda message: report(Notice(message)),
            gate=self._gate,
            ask_caller=partial(self._ask_caller, ticket),
        )
        return await request.run(context)

    async def _ask_caller(self, ticket: int, prompt: Prompt) -> Answer:
        self._awaited[ticket, prompt.step] = awaited = asyncio.Future[Answer]()
        self._events.put_nowait(CallerAsked(ticket, prompt))
        try:
            return await awaited
        finally:
            del self._awaited[ticket, prompt.step]

    def _report_end(self, ticket: int, task: asyncio.Task[AttemptResult[object]]) -> None:
        del self._running[ticket]
        was_cancelled = ticket in self._cancelled
        self._cancelled.discard(ticket)
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if was_cancelled:
            self._events.put_nowait(AttemptCancelled(ticket))
        elif error is None:
            self._events.put_nowait(AttemptFinished(ticket, task.result()))
        else:
            known = error if isinstance(error, LlenvsError) else MachineError(f"An actor failed: {error!r}")
            self._events.put_nowait(RequestFailed(ticket, known))

    def _cancel(self, tickets: Sequence[int]) -> None:
        """Cancel each at most once, because a second time would interrupt the removal of its containers."""
        for ticket in tickets:
            if ticket in self._running and ticket not in self._cancelled:
                self._cancelled.add(ticket)
                self._running[ticket].cancel()


async def _until_idle() -> None:
    """Delay a report while the worker is busy. It has no use for more work yet, and fewer reports save calls to Ray."""
    deadline = time.monotonic() + _MAX_REPORT_DELAY_SECONDS
    while (began := time.monotonic()) < deadline:
        await asyncio.sleep(0)
        await asyncio.sleep(0)  # It takes one turn to hand a reply to a coroutine, and another to act on it.
        if time.monotonic() - began < 2 * _IDLE_TURN_SECONDS:
            return
