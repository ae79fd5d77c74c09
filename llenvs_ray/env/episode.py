"""One episode in one sandbox: its steps, its budgets and its end. Jobs and the Python API both play this."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from llenvs_ray.core.errors import ContainerDestroyedError, ContainerUnreachableError, VerifierError
from llenvs_ray.core.records import Mark, Restore, StopReason, Turn
from llenvs_ray.env.extraction import storable
from llenvs_ray.env.grading import Grade, grade
from llenvs_ray.env.text import TextMode
from llenvs_ray.env.tools import ToolMode
from llenvs_ray.shell.sandbox import Sandbox
from llenvs_ray.snapshots.capture import Snapshotter


class Mode(Protocol):
    async def read(self, action: str, reply: str | None, literal: bool) -> Turn:
        """The turn that the policy asks for, with no outcome yet."""

    async def play(self, turn: Turn, time_left: float) -> tuple[Turn, bool]:
        """The turn with its outcome, and whether it submits. By itself this spends no step and no time."""


class Episode:
    def __init__(
        self, sandbox: Sandbox, prefix: Sequence[Turn] = (), mark: Mark | None = None, restored: Restore | None = None
    ) -> None:
        """`sandbox` is in the state that `prefix` led to, and the prefix's steps and time are already spent."""
        self.sandbox = sandbox
        self.turns = list(prefix)
        self.stop_reason: StopReason | None = None
        self.restored = restored
        """How the sandbox got to the end of the prefix."""
        self.mark = mark
        """That of the newest state that was saved."""
        self.snapshotter = Snapshotter(sandbox)
        self._params = sandbox.stage.params
        self.mode: Mode = ToolMode(sandbox) if self._params.tool_mode else TextMode(sandbox)
        self.renew_budget()
        self.time_left -= sum(map(self._cost, prefix))

    def renew_budget(self) -> None:
        own, recommended = self._params.trajectory_timeout, self.sandbox.stage.task.harbor.config.agent.timeout_sec
        self.time_left = math.inf if own is None else min(own, recommended or math.inf)
        self._since = time.monotonic()

    def inherit_budget(self, original: "Episode") -> None:
        self.time_left, self._since = original.time_left, original._since

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the engine's own work between steps, which no accounting charges."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._since += time.monotonic() - began

    async def step(self, action: str, reply: str | None = None, *, literal: bool = False) -> Turn:
        """`literal` marks a command that no extractor needs to find."""
        turn = await self.mode.read(storable(action), reply and storable(reply), literal)
        began, submits = time.monotonic(), False
        turn = replace(turn, wait_seconds=began - self._since)
        time_left = self.time_left - self._cost(turn)
        try:
            if time_left > 0:
                turn, submits = await self.mode.play(turn, time_left)
            else:
                turn = replace(turn, observation="[The time for this task is up. Nothing was run.]")
        except ContainerDestroyedError as error:
            turn = replace(turn, observation=f"[The container is destroyed: {error}]")
            self.stop_reason = "container_destroyed"
        self._since = time.monotonic()
        self.turns.append(turn := replace(turn, seconds=self._since - began))
        self.time_left -= self._cost(turn)
        self.stop_reason = self.stop_reason or self._ending(submits)
        return turn

    async def grade(self) -> Grade:
        """The outcome of an ended episode. The tests enter the container here, so nothing acts in it afterwards."""
        assert self.stop_reason is not None
        wanted = self.stop_reason == "submitted" or self._params.verify_on_truncation
        if self.stop_reason == "container_destroyed" or not wanted:
            return Grade(0.0)
        was_full = False
        try:
            was_full = await self.sandbox.is_full()
            return await grade(self.sandbox)
        except ContainerDestroyedError:  # By something that the policy left running.
            output = None
        except (VerifierError, ContainerUnreachableError) as error:
            if not was_full or (isinstance(error, VerifierError) and error.rewards):
                raise
            output = f"The policy left the verifier no memory. {error}"
        self.stop_reason = "container_destroyed"
        return Grade(0.0, output=output)

    def _cost(self, turn: Turn) -> float:
        return turn.seconds + (turn.wait_seconds if self._params.timeout_accounting == "wall_clock" else 0)

    def _ending(self, submits: bool) -> StopReason | None:
        if submits:
            return "submitted"
        if self.time_left <= 0:
            return "trajectory_timeout"
        return "max_steps" if len(self.turns) >= self._params.max_steps else None
