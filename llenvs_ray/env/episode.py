"""One episode in one sandbox: its steps, its budgets and its end. Jobs and the Python API both play this."""

import asyncio
import time
from collections.abc import Sequence

from llenvs_ray.core.errors import ContainerDestroyedError
from llenvs_ray.core.records import StopReason, Turn
from llenvs_ray.env.grading import Grade, grade
from llenvs_ray.shell.output import MAX_CHARS, Outcome
from llenvs_ray.shell.sandbox import Sandbox
from llenvs_ray.shell.syntax import is_incomplete

MAX_COMMAND_BYTES = 4 * 2**20
_MAX_SUBMIT_CANDIDATES = 100


class Episode:
    def __init__(self, sandbox: Sandbox, prefix: Sequence[Turn] = ()) -> None:
        """`sandbox` is in the state that `prefix` led to, and the prefix's steps and time are already spent."""
        self.sandbox = sandbox
        self.turns = list(prefix)
        self.stop_reason: StopReason | None = None
        self._params = params = sandbox.stage.params
        self._time_left = float("inf")
        if params.trajectory_timeout is not None:
            budget = min(params.trajectory_timeout, sandbox.stage.task.harbor.config.agent.timeout_sec or float("inf"))
            self._time_left = budget - sum(turn.seconds for turn in prefix)

    async def step(self, action: str, reply: str | None = None) -> Turn:
        action = action.encode(errors="replace").decode()  # Half a surrogate pair can be neither run nor stored.
        command, submits = await self._parse(action)
        started = time.monotonic()
        observation, exit_code = "", None
        if command.strip() or not submits:
            try:
                observation, exit_code = await self.run(command, self._time_left)
            except ContainerDestroyedError as error:
                observation, self.stop_reason = f"[The container is destroyed: {error}]", "container_destroyed"
        turn = Turn(action, observation, exit_code, time.monotonic() - started, reply)
        self.turns.append(turn)
        self._time_left -= turn.seconds
        self.stop_reason = self.stop_reason or self._ending(submits)
        return turn

    async def run(self, command: str, time_left: float = float("inf")) -> tuple[str, int | None]:
        """A command's observation and exit code. By itself this spends no step and no time."""
        timeout = min(self._params.command_soft_timeout or self._params.exec_timeout, time_left)
        if "\0" in command:
            outcome = Outcome("", 2, "A command cannot hold a NUL character. Nothing was run.")
        elif len(command.encode()) > MAX_COMMAND_BYTES:
            outcome = Outcome("", 2, f"A command can be {MAX_COMMAND_BYTES} bytes at most. Nothing was run.")
        else:
            limit = min(self._params.max_observation_chars or MAX_CHARS, MAX_CHARS)
            outcome = await self.sandbox.run(command, timeout, limit)
        return _observation(outcome, timeout), outcome.exit_code

    async def grade(self) -> Grade:
        """The outcome of an ended episode. The tests enter the container here, so nothing acts in it afterwards."""
        assert self.stop_reason is not None
        wanted = self.stop_reason == "submitted" or self._params.verify_on_truncation
        if self.stop_reason == "container_destroyed" or not wanted:
            return Grade(0.0)
        try:
            if self.sandbox.channel.closed:
                await self.sandbox.reconnect()
        except ContainerDestroyedError:  # By something that the policy left running.
            self.stop_reason = "container_destroyed"
            return Grade(0.0)
        return await grade(self.sandbox)

    def _ending(self, submits: bool) -> StopReason | None:
        if submits:
            return "submitted"
        if self._time_left <= 0:
            return "trajectory_timeout"
        return "max_steps" if len(self.turns) >= self._params.max_steps else None

    async def _parse(self, action: str) -> tuple[str, bool]:
        """The command to run, and whether to submit after it. What follows the keyword is dropped."""
        lines = action.split("\n")
        candidates = [number for number, line in enumerate(lines) if line.strip() == self._params.submit_keyword]
        for number in candidates[:_MAX_SUBMIT_CANDIDATES]:
            before = "\n".join(lines[:number])
            if not before.strip() or not (before.endswith("\\") or await asyncio.to_thread(is_incomplete, before)):
                return before, True
        return action, False


def _observation(outcome: Outcome, timeout: float) -> str:
    notes = [f"[{outcome.note}]"] if outcome.note else []
    if outcome.exit_code is None:
        notes.insert(0, f"[Command timed out after {timeout:.3g} s and was stopped]")
    if outcome.text.strip() or notes:
        return "\n".join(filter(None, [outcome.text, *notes]))
    return (
        f"[exit code: {outcome.exit_code}]" if outcome.exit_code else "[Command completed successfully with no output]"
    )
