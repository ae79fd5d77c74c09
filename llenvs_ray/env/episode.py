"""One episode in one sandbox: its steps, its budgets and its end. Jobs and the Python API both play this."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from llenvs_ray.core.errors import ContainerDestroyedError, ContainerUnreachableError, MachineError, RuntimeCallError
from llenvs_ray.core.records import Checkpoint, Grade, Restore, StopReason, Turn
from llenvs_ray.env.budget import seconds_charged, time_left_after, whole_budget
from llenvs_ray.env.clock import Clock
from llenvs_ray.env.grader import SandboxGrader
from llenvs_ray.env.policy import Decision
from llenvs_ray.env.trial import Trial
from llenvs_ray.restore.snapshotter import Snapshotter
from llenvs_ray.sandbox.actions.extraction import storable
from llenvs_ray.sandbox.actions.text import TextMode
from llenvs_ray.sandbox.actions.tools import ToolMode
from llenvs_ray.sandbox.sandbox import Sandbox


class Mode(Protocol):
    async def read(self, action: str, reply: str | None, literal: bool) -> Turn:
        """The turn that the policy asks for, with no outcome yet."""

    async def play(self, turn: Turn, time_left: float) -> tuple[Turn, bool]:
        """The turn with its outcome, and whether it submits. By itself this spends no step and no time."""


class Episode:
    def __init__(
        self,
        sandbox: Sandbox,
        prefix: Sequence[Turn] = (),
        checkpoint: Checkpoint | None = None,
        restored: Restore | None = None,
    ) -> None:
        """`sandbox` is in the state that `prefix` led to, and the prefix's steps and time are already spent."""
        self.sandbox = sandbox
        self.turns = list(prefix)
        self.stop_reason: StopReason | None = None
        self.restored = restored
        """How the sandbox got to the end of the prefix."""
        self.checkpoint = checkpoint
        """That of the newest state that was saved."""
        self.snapshotter = Snapshotter(sandbox)
        self.grader = SandboxGrader(sandbox)
        self.trial = Trial(sandbox.prepared, self.grader, prefix)
        self.clock = Clock()
        self._params = sandbox.prepared.params
        self.mode: Mode = ToolMode(sandbox) if self._params.tool_mode else TextMode(sandbox)
        self.time_left = time_left_after(sandbox.prepared.task, self._params, prefix)

    def renew_budget(self) -> None:
        self.time_left = whole_budget(self.sandbox.prepared.task, self._params, self.trial.task_step)
        self.clock.restart()

    def inherit_budget(self, original: "Episode") -> None:
        self.time_left = original.time_left
        self.clock.restart(original.clock.elapsed)

    @property
    def thinking_time(self) -> float:
        """How long the policy may take over its next action."""
        return self.time_left if self._params.charges_thinking else math.inf

    async def step(self, action: str, reply: str | None = None) -> Turn:
        return await self.take(Decision(action, reply))

    async def take(self, decision: Decision) -> Turn:
        """Raises if the node disturbed the step, because its outcome may then not be the action's."""
        if paused := await self.sandbox.watch.forgive_pause():
            self.clock.refund(min(paused, self.clock.elapsed))
        turn = await self._read(decision)
        began = time.monotonic()
        turn, ending = await self._play(turn, decision, self.time_left - self._cost(turn))
        self.turns.append(turn := replace(turn, seconds=time.monotonic() - began))
        time_left = self.time_left - self._cost(turn)
        if not ending and (time_left <= 0 or len(self.turns) >= self._params.max_steps):
            ending = "trajectory_timeout" if time_left <= 0 else "max_steps"
        turn, self.stop_reason = await self.trial.rule(turn, ending, len(self.turns), time_left)
        self.turns[-1] = turn
        await self.sandbox.watch.check(kills=turn.exit_code != 0)
        self.time_left -= self._cost(turn)
        self.clock.restart()
        if turn.sequel == "next_task_step":
            self.renew_budget()
        return turn

    async def grade(self) -> Grade:
        """The outcome of an ended episode."""
        assert self.stop_reason is not None
        self.stop_reason, grade = await self.trial.finish(self.stop_reason)
        await self.sandbox.watch.check()
        return grade

    async def end_if_destroyed(self) -> None:
        """A process that the policy left running can destroy the container between two steps."""
        try:
            if self.sandbox.channel.closed:
                with self.clock.paused():
                    await self.sandbox.reconnect()
        except ContainerDestroyedError:
            self.stop_reason = "container_destroyed"

    async def _read(self, decision: Decision) -> Turn:
        action, reply = storable(decision.action), decision.reply and storable(decision.reply)
        turn = await self.mode.read(action, reply, decision.literal or bool(decision.complaint))
        if decision.complaint:
            turn = replace(turn, observation=storable(decision.complaint), invalid_action=True)
        if decision.keystrokes or decision.agent:
            turn = replace(turn, action_type="agent" if decision.agent else "keystrokes")
        waited = self.clock.elapsed
        return replace(turn, calls=decision.calls, memory=decision.memory, forced=decision.forced, wait_seconds=waited)

    async def _play(self, turn: Turn, decision: Decision, time_left: float) -> tuple[Turn, StopReason | None]:
        if time_left <= 0:
            return replace(turn, observation="[The time for this task is up. Nothing was run.]", late=True), None
        try:
            if decision.agent:
                return await decision.agent(turn, time_left)
            turn, submits = (turn, False) if turn.invalid_action else await self.mode.play(turn, time_left)
        except ContainerDestroyedError as error:
            return replace(turn, observation=f"[The container is destroyed: {error}]"), "container_destroyed"
        except (ContainerUnreachableError, RuntimeCallError, MachineError):
            if not await self.sandbox.watch.keeps_disk_full():
                raise
            return replace(turn, observation="[The container is destroyed: it filled its disk]"), "container_destroyed"
        return turn, "submitted" if submits else None

    def _cost(self, turn: Turn) -> float:
        return seconds_charged(self._params, turn)
