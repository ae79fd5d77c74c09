"""The rollout loop: restore, act, step, grade. Collections and branches both run here, on every runtime."""

import pickle
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from llenvs_ray.actors.messages import Event, Finished, Notice, Saved, Spent, Work, failure
from llenvs_ray.core.errors import ContextOverflowError, HookError, LlenvsError, NeverActedError, RolloutError
from llenvs_ray.core.ids import derive_seed, digest
from llenvs_ray.core.records import SAMPLED, Checkpoint, Restore, Rollout, SavedState
from llenvs_ray.env.artifacts import discard
from llenvs_ray.env.episode import Episode
from llenvs_ray.env.policy import Decision, Policy, PolicyInput, no_action
from llenvs_ray.env.signals import rollout_signals
from llenvs_ray.node.disk import await_room
from llenvs_ray.node.watch import NodeWatch
from llenvs_ray.restore.restoring import check_restored, foreseen_doubt, refusal, restore
from llenvs_ray.restore.saving import last_look, save
from llenvs_ray.sandbox.sandbox import Sandbox

_GRACE = 0.01
"""An alarm can ring a moment early, which would leave the policy a sliver of time for one more step."""


class Attempt:
    def __init__(self, work: Work, policy: Policy, node: str, report: Callable[[Event], None]) -> None:
        self._work, self._policy, self._node, self._report = work, policy, node, report
        self._episode: Episode | None = None
        self._last = work.start
        self._restored: Restore | None = None
        self._marks: list[Checkpoint] = []
        self._own_from = work.spec.first_step
        self._start_seconds = self._grade_seconds = 0.0

    async def run(self) -> Finished:
        """Raises only what must stop the job. Any other failure is in the result."""
        await await_room(self._work.prepared.runtime)
        work, began = self._work, time.monotonic()
        try:
            finished = await self._play_watched()
        except RolloutError as error:
            finished = failure(work.spec, error, work.attempt)
        except LlenvsError:
            raise
        except Exception:
            finished = failure(work.spec, RolloutError(traceback.format_exc()), work.attempt)
        finally:
            if self._episode:
                await self._episode.sandbox.close()
        await await_room(work.prepared.runtime)  # The driver may store the result on the disk that this rollout filled.
        return Finished(self._completed(finished.rollout, time.monotonic() - began), finished.retry)

    async def _play_watched(self) -> Finished:
        """Whatever fails while the node is short of something, or after a suspension, is laid on that."""
        watch = NodeWatch(self._work.prepared.runtime, self._work.prepared.task)
        with watch.covering():
            try:
                return await self._play()
            except Exception:
                await watch.check()
                raise

    async def _play(self) -> Finished:
        work, began = self._work, time.monotonic()
        self._episode = episode = await self._begin()
        self._start_seconds = time.monotonic() - began
        self._accept(episode.restored)
        if episode.time_left <= 0:
            raise NeverActedError(f"The steps before step {len(episode.turns)} used up the episode's time.")
        episode.trial.takes_process_rewards, episode.grader.artifacts_folder = work.scores_states, work.artifacts
        if work.artifacts:
            for task_step in work.prepared.task.steps[episode.trial.task_step :]:
                discard(work.artifacts / (task_step.name or ""))  # An earlier attempt's.
        while not episode.stop_reason:
            if self._last is None or self._last.step < len(episode.turns):
                await self._save(episode)
                if episode.stop_reason:
                    break
            try:
                decision = await self._decide(episode)
            except ContextOverflowError as error:
                if len(episode.turns) == self._policy_from:
                    raise NeverActedError(f"The context was full before the policy's first action. {error}") from error
                episode.stop_reason = "context_overflow"
            else:
                await episode.take(decision)
        if work.probes and (checkpoint := await last_look(episode)):
            self._marks.append(checkpoint)
        began = time.monotonic()
        grade = await episode.grade()
        self._grade_seconds = time.monotonic() - began
        try:
            signals = await rollout_signals(work.prepared, episode.turns, self._own_from, (episode.stop_reason, grade))
        except HookError as error:
            failed = failure(work.spec, error, work.attempt).rollout
            return Finished(replace(failed, rewards=grade.rewards, verifier_output=grade.output))
        graded = work.spec, episode.stop_reason, work.attempt, grade.reward, grade.rewards, grade.output
        return Finished(Rollout(*graded, signals=tuple(signals), task_step_rewards=grade.by_task_step))

    async def _begin(self) -> Episode:
        work, start = self._work, self._work.start
        if start is None:
            return Episode(await Sandbox.start(work.prepared))
        if work.restorer:
            episode = await check_restored(
                work.prepared, start.checkpoint, work.prefix, partial(work.restorer, work.prepared)
            )
        else:
            # A job may ask for lossy branches, but not for a lossy trajectory.
            is_lossy = not work.spec.state and start.checkpoint.restore.faithful is False
            checkpoint = start.checkpoint.by_replay() if is_lossy else start.checkpoint
            self._accept(foreseen_doubt(checkpoint))
            earlier = map(pickle.loads, work.earlier)
            episode = await restore(
                work.prepared, checkpoint, work.prefix, work.store, earlier, work.replay_cache_bytes
            )
        if work.fresh_budget:
            episode.renew_budget()
        return episode

    def _accept(self, way: Restore | None) -> None:
        """Raises unless the rollout may go on from such a restore."""
        self._restored, work = way, self._work
        if way and not way.faithful and not work.count_unfaithful:
            raise refusal(work.spec.task.name, len(work.prefix), way)

    @property
    def _policy_from(self) -> int:
        """The first step whose action is the policy's own. A sampled arm repeats one that the policy drew."""
        is_foreign = bool(self._work.forced) and not (self._work.spec.arm or "").startswith(SAMPLED)
        return self._own_from + is_foreign

    async def _decide(self, episode: Episode) -> Decision:
        work, step = self._work, len(episode.turns)
        if step < len(work.recorded):
            return work.recorded[step]
        if work.forced and step == self._own_from:
            return replace(work.forced, forced=True)
        policy_input = PolicyInput(
            work.prepared.task,
            work.prepared.params,
            episode.turns,
            self._policy_from,
            derive_seed(work.spec.rollout_id, step),
            family=work.spec.state.state_id if work.spec.state else work.spec.rollout_id,
            clock=episode.clock,
            sandbox=episode.sandbox,
            artifacts=work.artifacts,
            tell=lambda message: self._report(Notice(message)),
            spend=lambda tokens: self._report(Spent(tokens)),
        )
        async with episode.clock.until(episode.thinking_time + _GRACE):
            return await self._policy.act(policy_input)
        return no_action(policy_input, "", "[No action came in time.]")

    async def _save(self, episode: Episode) -> None:
        """A collection reports each state at once, to be stored and branched. A branch's come with its result."""
        work, spec, step = self._work, self._work.spec, len(episode.turns)
        if spec.state and work.save_by == "replay" and not work.probes:
            return
        if not spec.state and step and episode.turns[-1].action_type == "agent":  # No replay could reach it.
            return
        if await episode.sandbox.watch.keeps_disk_full():  # A snapshot of it would fill the disk of every branch.
            checkpoint = await save(episode, None, "replay")
        elif work.save_at is None or step in work.save_at or work.save_by == "replay":
            checkpoint = await save(episode, work.store, work.save_by)
        else:  # No branch starts here, but an interrupted collection may have to go on from it.
            checkpoint = await save(episode, work.store, "auto", dumps=False)
        await episode.end_if_destroyed()
        await episode.sandbox.watch.check()
        if episode.stop_reason:
            return
        if spec.state:
            self._marks.append(checkpoint)
            return
        turn, parent = (episode.turns[-1], self._last.state_id) if self._last else (None, None)
        history: tuple[object, ...] = (
            (parent, turn.action, turn.observation, turn.exit_code, turn.reply) if turn else ()
        )
        history += (turn.notice, turn.memory) if turn and (turn.notice or turn.memory) else ()
        state_id = digest("state", spec.rollout_id, *history)
        self._last = SavedState(
            state_id, spec.task, spec.rollout_id, step, parent, checkpoint, turn.check if turn else None
        )
        self._report(Saved(self._last, turn))

    def _completed(self, rollout: Rollout, seconds: float) -> Rollout:
        """What is known of a grading covers a branch's prefix too, and the tokens only its own steps."""
        prepared, episode, first_step = self._work.prepared, self._episode, self._last.step if self._last else 0
        turns = episode.turns if episode else []
        checks = [turn.check for turn in turns if turn.check]
        counted = [call for turn in turns[self._own_from :] for call in turn.calls if call.prompt_tokens is not None]
        return replace(
            rollout,
            restore=self._restored,
            first_step=first_step,
            turns=tuple(turns[first_step:]),
            checkpoints=tuple(self._marks),
            seconds=seconds,
            start_seconds=self._start_seconds,
            grade_seconds=self._grade_seconds,
            graded_in_place=any(check.graded_on == "frozen" for check in checks),
            diagnostic_feedback=any(check.disclosed for check in checks),
            prompt_tokens=sum(call.prompt_tokens or 0 for call in counted) if counted else None,
            completion_tokens=sum(call.completion_tokens or 0 for call in counted) if counted else None,
            shared_network=any(each.on_host_network for each in (prepared, *prepared.verifiers.values())),
            node=self._node,
        )
