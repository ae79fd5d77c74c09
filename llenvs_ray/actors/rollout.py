"""The rollout loop: restore, act, step, grade. Collections and branches both run here, on every runtime."""

import time
import traceback
from collections.abc import Callable
from dataclasses import replace

from llenvs_ray.actors.messages import Finished, Saved, Work, failure
from llenvs_ray.core.errors import ContextOverflowError, LlenvsError, MachineError, RolloutError
from llenvs_ray.core.ids import derive_seed, digest
from llenvs_ray.core.records import Restore, Rollout, SavedState
from llenvs_ray.env.episode import Episode
from llenvs_ray.policies.base import Policy, View
from llenvs_ray.restore.planner import save
from llenvs_ray.restore.restorer import restore
from llenvs_ray.shell.sandbox import Sandbox
from llenvs_ray.snapshots.store import SnapshotStore


class Attempt:
    def __init__(self, work: Work, policy: Policy, store: SnapshotStore, report: Callable[[Saved], None]) -> None:
        self._work, self._policy, self._store, self._report = work, policy, store, report
        self._episode: Episode | None = None
        self._restored: Restore | None = None
        self._last = work.start

    async def run(self) -> Finished:
        """Raises only what must stop the job. Any other failure is in the result."""
        work, began = self._work, time.monotonic()
        try:
            finished = Finished(await self._play())
        except RolloutError as error:
            finished = failure(work.planned, error, work.attempt)
        except LlenvsError:
            raise
        except Exception:
            finished = failure(work.planned, RolloutError(traceback.format_exc()), work.attempt)
        finally:
            if self._episode:
                await self._episode.sandbox.close()
        first = self._last.step if self._last else 0
        turns = tuple(self._episode.turns[first:]) if self._episode else ()
        seconds = time.monotonic() - began
        rollout = replace(finished.rollout, restore=self._restored, first_step=first, turns=turns, seconds=seconds)
        return replace(finished, rollout=rollout)

    async def _play(self) -> Rollout:
        planned, stage = self._work.planned, self._work.stage
        self._episode = episode = await self._begin()
        while not episode.stop_reason:
            step = len(episode.turns)
            if not planned.state and (self._last is None or self._last.step < step):
                await self._save(episode)
            start = planned.state.step if planned.state else 0
            view = View(stage.task, stage.params, episode.turns, start, derive_seed(planned.rollout_id, step))
            try:
                decision = await self._policy.act(view)
            except ContextOverflowError:
                episode.stop_reason = "context_overflow"
            else:
                await episode.step(decision.action, decision.reply)
        grade = await episode.grade()
        return Rollout(planned, episode.stop_reason, self._work.attempt, grade.reward, grade.rewards, grade.output)

    async def _begin(self) -> Episode:
        work, start = self._work, self._work.start
        if start is None:
            return Episode(await Sandbox.start(work.stage))
        if not work.planned.state and start.restore.faithful is False:
            start = replace(start, snapshot_id=None)  # A job may ask for lossy branches, but not a lossy trajectory.
        episode, self._restored = await restore(work.stage, start, work.prefix, self._store)
        return episode

    async def _save(self, episode: Episode) -> None:
        planned, branch, step = self._work.planned, self._work.branch, len(episode.turns)
        choice = branch.restore if branch and branch.covers(step) else "replay"
        try:
            way, snapshot_id = await save(episode.sandbox, self._store, choice)
        except OSError as error:
            raise MachineError(f"Cannot write to {self._store.blobs.folder}: {error.strerror}.") from error
        # A snapshot is only as true to its history as the container that it was taken of.
        if way.faithful and self._restored and not self._restored.faithful:
            cause = self._restored.reason if self._restored.faithful is False else "an unchecked replay"
            way = Restore(way.method, self._restored.faithful, f"the collection was resumed: {cause}")
        turn, parent = (episode.turns[-1], self._last.state_id) if self._last else (None, None)
        history = (parent, turn.action, turn.observation, turn.exit_code, turn.reply) if turn else ()
        state_id = digest("state", planned.rollout_id, *history)
        self._last = SavedState(state_id, planned.task, planned.rollout_id, step, parent, way, snapshot_id)
        self._report(Saved(self._last, turn))
