"""Holds a worker's rollouts back while a trainer updates the model's weights, and tells which weights are current."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

from llenvs_ray.env.clock import Clock


class Weights(NamedTuple):
    """What the trainer has last said about the weights."""

    number: int = 0
    """It rises with each pause and each resumption, so that a late message can be told from a newer one."""
    is_paused: bool = False
    revision: str | None = None
    revised_at: int = 0
    """The `number` with which `revision` came."""


class Revision(NamedTuple):
    """The label of the weights that a rollout was asked to use."""

    label: str | None
    as_of: int | None = None
    """The `Weights.number` at that time. None for a policy whose weights the trainer does not update."""

    def under(self, weights: Weights) -> str | None:
        return weights.revision if self.as_of is not None and weights.revised_at > self.as_of else self.label


class WeightsGate:
    def __init__(self) -> None:
        self.weights = Weights()
        self._n_sampling, self._changed = 0, asyncio.Event()
        self._caller_clocks: dict[Clock, ExitStack] = {}

    def update(self, weights: Weights) -> None:
        if weights.number > self.weights.number:
            self.weights = weights
            for clock in self._caller_clocks:
                self._follow_pause(clock)
            self._announce()

    async def until_idle(self) -> None:
        """Wait until no policy is choosing an action, or the pause is over."""
        while self._n_sampling and self.weights.is_paused:
            await self._changed.wait()

    @asynccontextmanager
    async def sampling(self, clock: Clock) -> AsyncIterator[None]:
        """Wait out a pause, at no cost to the policy's time. A later pause waits for the block to end."""
        while self.weights.is_paused:
            with clock.paused():
                await self._changed.wait()
        self._n_sampling += 1
        try:
            yield
        finally:
            self._n_sampling -= 1
            self._announce()

    @asynccontextmanager
    async def waiting_for_caller(self, clock: Clock) -> AsyncIterator[None]:
        """Stop the clock during pauses. A caller that is itself the model need not be held back."""
        with ExitStack() as self._caller_clocks[clock]:
            try:
                self._follow_pause(clock)
                yield
            finally:
                del self._caller_clocks[clock]

    def _follow_pause(self, clock: Clock) -> None:
        (pause := self._caller_clocks[clock]).close()
        if self.weights.is_paused:
            pause.enter_context(clock.paused())

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
