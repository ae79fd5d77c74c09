"""The rules of a trial: which endings are final, when the tests run before the end, and what the policy is told."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llenvs_ray.core import blame
from llenvs_ray.core.errors import ContainerDestroyedError, StartError, VerifierError
from llenvs_ray.core.records import Check, StopReason, Turn
from llenvs_ray.env.controls import control_is_graded
from llenvs_ray.env.grading import Verdict, grade_task_step
from llenvs_ray.env.outcome import Grade, chosen, is_usable, outcome, takes_last
from llenvs_ray.sandbox.channel import ChannelClosedError
from llenvs_ray.sandbox.preparation import prepare_task_step
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.steps import TaskStep

_DIAGNOSTIC_CHARS = 4000
_PART_ENDINGS = ("submitted", "trajectory_timeout", "agent_exited")
type Ruling = tuple[Turn, StopReason | None]


class Trial:
    def __init__(self, sandbox: Sandbox, prefix: Sequence[Turn]) -> None:
        self._sandbox, self._stage, self._params = sandbox, sandbox.prepared, sandbox.prepared.params
        ends = [turn.check for turn in prefix if turn.sequel == "next_task_step"]
        self._graded = [check.rewards if check else None for check in ends]
        self._active = sum(turn.seconds + turn.wait_seconds for turn in prefix)
        self._last: Verdict | None = None
        """Of the present part, where that is final already."""
        self._control_seconds = 0.0
        self.scores_states = True
        self.artifacts: Path | None = None
        """Where to keep them."""

    @property
    def task_step(self) -> int:
        return len(self._graded)

    async def rule(self, turn: Turn, ending: StopReason | None, steps: int, time_left: float) -> Ruling:
        """What follows `turn`, which is number `steps` and by itself would mean `ending`."""
        steps_left = self._params.max_steps - steps
        if steps_left > 0 and ending in _PART_ENDINGS and self.task_step + 1 < len(self._stage.task.steps):
            turn, ending = await self._end_part(turn, ending)
        elif steps_left > 0 and time_left > 0 and ending == "submitted" and self._stage.continues:
            turn, ending = await self._judge_submit(turn, steps_left, time_left)
        before, self._active = self._active, self._active + turn.seconds + turn.wait_seconds
        if not ending and not turn.check and self.scores_states and self._is_due(steps, before):
            verdict = await self._grade(goes_on=True)
            self._last = verdict if verdict.forfeit == "container_destroyed" else None
            return replace(turn, check=self._check(verdict)), "container_destroyed" if self._last else None
        return turn, ending

    async def finish(self, ending: StopReason) -> tuple[StopReason, Grade]:
        """The tests may enter the container here, so nothing acts in it afterwards."""
        tests, verdict = self._is_graded(ending), self._last
        if ending == "container_destroyed":
            verdict = verdict or Verdict()
        elif not verdict:
            wanted = tests or self.artifacts
            verdict = await self._grade(goes_on=False, tests=tests, keep=True) if wanted else Verdict()
        ending = verdict.forfeit or ending
        if verdict.error:
            raise verdict.error
        if not self._params.verify:
            return ending, Grade(None)
        cut_short = ending not in ("min_reward", "setup_failed")
        return ending, outcome(self._stage, [*self._graded, verdict.rewards], verdict.output, cut_short=cut_short)

    async def _end_part(self, turn: Turn, ending: StopReason) -> Ruling:
        task_step, following = self._stage.task.steps[self.task_step : self.task_step + 2]
        self._last = verdict = await self._grade(goes_on=True, tests=self._is_graded(ending), keep=True)
        if verdict.forfeit or verdict.error:
            return turn, ending
        if self._params.verify:
            turn, rewards = replace(turn, check=self._check(verdict)), verdict.rewards or {}
            if any(rewards.get(key, -math.inf) < least for key, least in task_step.min_reward.items()):
                return turn, "min_reward"
        try:
            await self._prepare(following)
        except ContainerDestroyedError as error:
            self._graded.append(verdict.rewards)
            self._last = Verdict().forfeited("container_destroyed", f"The container is destroyed: {error}.")
            return turn, "container_destroyed"
        except StartError as error:
            if self._params.verify and takes_last(self._stage):
                lost = VerifierError(f"{error} So the task's final step has no reward.")
                self._graded.append(verdict.rewards)
                self._last = await self._against_control(Verdict(error=lost), len(self._stage.task.steps) - 1)
                return turn, ending
            self._last = replace(verdict, output=f"{verdict.output or ''}{error}")
            return turn, "setup_failed"
        self._graded.append(verdict.rewards)
        self._last = None
        return replace(turn, sequel="next_task_step", notice=following.instruction), None

    async def _prepare(self, task_step: TaskStep) -> None:
        try:
            await prepare_task_step(self._stage, self._sandbox.channel, task_step)
        except ChannelClosedError as error:
            await self._sandbox.reconnect()
            raise StartError(f"The set-up of step {task_step.name} was killed.") from error

    async def _judge_submit(self, turn: Turn, steps_left: int, time_left: float) -> Ruling:
        """The policy asked for this grading, so its time counts. That also bounds a policy that only ever submits."""
        began, self._control_seconds = time.monotonic(), 0
        verdict = await self._grade(goes_on=True)
        took = time.monotonic() - began - self._control_seconds
        turn = replace(turn, check=(check := self._check(verdict)), seconds=turn.seconds + took)
        if check.reward is None or check.reward >= 1:
            self._last = verdict
            if self.artifacts and not verdict.forfeit:
                await self._grade(goes_on=False, tests=False, keep=True)
            return turn, "submitted"
        if took >= time_left:
            return turn, "submitted"
        left = f"{time_left - took:.0f} seconds" if math.isfinite(time_left) else f"{steps_left} steps"
        notice = f"The work was submitted and did not pass. You have {left} left. Go on with it, and submit again."
        if self._params.verifier_feedback == "diagnostic":
            said = (verdict.output or "")[-_DIAGNOSTIC_CHARS:]
            notice += f"\nRewards: {json.dumps(verdict.rewards)}\nThe verifier's output:\n{said}"
            turn = replace(turn, check=replace(check, disclosed=True))
        if self._params.continue_mode == "fresh_conversation":
            notice = f"{self._stage.task.instruction.rstrip()}\n\n{notice}"
        return replace(turn, sequel=self._params.continue_mode, notice=notice), None

    def _is_due(self, steps: int, active_before: float) -> bool:
        every, period = self._params.process_reward_steps, self._params.process_reward_seconds
        return bool((every and steps % every == 0) or (period and self._active // period > active_before // period))

    def _is_graded(self, ending: StopReason) -> bool:
        return self._params.verify and (ending in ("submitted", "agent_exited") or self._params.verify_on_truncation)

    async def _grade(self, *, goes_on: bool, tests: bool = True, keep: bool = False) -> Verdict:
        keep_in = self.artifacts if keep else None
        verdict = await grade_task_step(self._sandbox, self.task_step, tests=tests, goes_on=goes_on, keep_in=keep_in)
        if not tests or verdict.forfeit or is_usable(self._stage, verdict.rewards):
            return verdict
        if not goes_on:
            await self._sandbox.close()  # The control takes its place on the node.
        return await self._against_control(verdict, self.task_step)

    async def _against_control(self, verdict: Verdict, task_step: int) -> Verdict:
        """A verdict without a reward becomes a forfeit if a control of that part gets one."""
        await self._sandbox.watch.check()
        began = time.monotonic()
        is_graded = await control_is_graded(self._stage, task_step)
        self._control_seconds += time.monotonic() - began
        if blame.for_missing_reward(starved=False, control_is_graded=is_graded) != "policy":
            return verdict
        problem = verdict.error or f"The verifier gave the rewards {list(verdict.rewards or ())}, but not the outcome."
        return verdict.forfeited("grading_broken", f"{problem} A control gets a reward, so the policy is to blame.")

    def _check(self, verdict: Verdict) -> Check:
        reward = 0.0 if verdict.forfeit == "grading_broken" else chosen(self._stage, verdict.rewards)
        return Check(reward, verdict.rewards, verdict.graded_on, str(verdict.error) if verdict.error else verdict.cause)
