"""A job's side of the driver: what each rollout is, and what becomes of its results."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Literal, Protocol

from llenvs_ray.actors.messages import Saved, Work, failure
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import (
    DISTURBANCES,
    JobError,
    ModelError,
    ModelUnreachableError,
    NeverActedError,
    NodeLostError,
    RolloutError,
    SetAsideError,
    TokenCapError,
    UnfaithfulRestoreError,
)
from llenvs_ray.core.records import GIVEN, Rollout, SavedState, TaskKey
from llenvs_ray.dataset.images import StoredImages
from llenvs_ray.dataset.writer import Dataset
from llenvs_ray.env.policy import Decision, PolicyInput
from llenvs_ray.node.disk import is_full
from llenvs_ray.policies.scripted import decision_for
from llenvs_ray.restore.pruning import Pruner
from llenvs_ray.restore.self_test import why_no_snapshot
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.scheduler.lineup import Assignment
from llenvs_ray.scheduler.methods import refusal
from llenvs_ray.scheduler.placement import Placement
from llenvs_ray.scheduler.plan import Plan, turn_to_repeat
from llenvs_ray.scheduler.progress import Pace, Progress
from llenvs_ray.tasks.catalog import Catalog

MAX_FAILURES = 10
"""After so many error rows in a row, a task's other rollouts are not played."""
_NOT_THE_TASKS = (
    *(ModelError.code, ModelUnreachableError.code, NodeLostError.code, *DISTURBANCES),
    *(UnfaithfulRestoreError.code, NeverActedError.code),
)
"""These come from the model, the node or one state, and say nothing about the task's other rollouts."""
_REPEAT_SECONDS, _PROGRESS_SECONDS = 60, 0.25


class Observer(Protocol):
    def note(self, message: str) -> None: ...

    def finished(self, rollout: Rollout) -> None: ...

    def progress(self, progress: Progress) -> None: ...


class JobClient:
    def __init__(
        self, job: Job, catalog: Catalog, dataset: Dataset, observer: Observer, set_aside: dict[str, str]
    ) -> None:
        self._job, self._dataset, self._observer, self._set_aside = job, dataset, observer, set_aside
        self._failures: Counter[TaskKey] = Counter()
        self._failing: dict[TaskKey, RolloutError] = {}
        self._pace, self._finished, self._published = Pace(), 0, -math.inf
        self._load: dict[str, Any] = {}
        self._shares_scratch_disk = False
        tasks = [*(task.key for task in catalog.tasks), *catalog.broken]
        self.lineup = Plan(job, tasks, dataset)
        self.policies = (job.branch_policy,) if job.source else (job.policy, job.branch_policy)
        self._noted: dict[str, float] = {}
        self._proofs: dict[str, asyncio.Task[str | None]] = {}
        self._images = StoredImages(job.output, dataset.earlier_states)
        self._pruner = Pruner(dataset.store) if job.snapshots.keep == "needed" else None
        if self._pruner:
            needed = [state for state in dataset.earlier_states if state.rollout_id in self.lineup.left]
            dataset.store.keep_only(state.checkpoint.snapshot_id for state in needed if state.checkpoint.snapshot_id)
            for state in needed:
                self._hold(state)

    def work(self, assignment: Assignment, prepared: PreparedTask) -> Work:
        job, branch, is_branch = self._job, self._job.branch, bool(assignment.spec.state)
        keeps = job.keep_artifacts == "all" or (job.keep_artifacts == "collect" and not is_branch)
        return Work(
            spec=assignment.spec,
            attempt=assignment.attempt,
            prepared=prepared,
            policy=job.branch_policy if is_branch else job.policy,
            store=self._dataset.store,
            start=assignment.start,
            prefix=assignment.prefix,
            earlier=assignment.earlier,
            replay_cache_bytes=0 if job.restore == "replay" else job.snapshots.cache_bytes,
            save_by="replay" if is_branch else job.restore,
            save_at=branch.steps if branch else None,
            count_unfaithful=bool(branch and branch.count_unfaithful),
            forced=self._forced(assignment, prepared),
            fresh_budget=bool(is_branch and branch and branch.fresh_budget),
            scores_states=not is_branch,
            artifacts=self._dataset.artifacts / assignment.spec.rollout_id if keeps else None,
        )

    async def prepare(self, prepared: PreparedTask) -> PreparedTask:
        """A job that insists on exact snapshots gets one real dump and restore before any work."""
        if self._job.restore == "snapshot_exact":
            if (kind := prepared.params.environment_type) not in self._proofs:
                self._proofs[kind] = asyncio.create_task(why_no_snapshot(prepared.runtime, prepared.image, memory=True))
            if why := await self._proofs[kind]:
                raise refusal("snapshot_exact", why)
        self._shares_scratch_disk |= prepared.runtime.scratch.stat().st_dev == self._job.output.stat().st_dev
        prepared = await self._images.as_saved(prepared)
        if self._job.snapshots.with_images:
            await self._images.keep(prepared)
        return prepared

    def give_up(self, task: TaskKey, error: RolloutError) -> None:
        self._drop(task, error)
        self._set_aside[task.name] = error.code
        self._observer.note(f"Skipping {task.name}. {error}")

    def saved(self, event: Saved) -> None:
        self._dataset.add_state(event.state, event.turn)
        self.lineup.saved(event.state, event.turn)
        self._hold(event.state)
        if error := self._failing.get(event.state.task):
            self._drop(event.state.task, error)

    def finished(self, rollout: Rollout) -> None:
        self._dataset.add_rollout(rollout)
        self._observer.finished(rollout)
        self._finished += 1
        if (trajectory := self.lineup.stored(rollout)) and self._pruner:
            self._dataset.after_flush.append(partial(self._pruner.release, trajectory))
        self._watch_for_failing(rollout)
        if rollout.error == ModelUnreachableError.code and not self.lineup.halted:
            self.lineup.halted = True
            self.note("No more rollouts are started. Once the model is back, the same command goes on with them.")

    def spent(self, tokens: int | None) -> None:
        if tokens is None and self._job.max_total_tokens:
            raise JobError("The model server reports no usage, so `max_total_tokens` cannot be kept. Remove it.")
        self._dataset.tokens += tokens or 0

    def note(self, message: str) -> None:
        """Every actor tells of the same outage."""
        if time.monotonic() - self._noted.get(message, -math.inf) > _REPEAT_SECONDS:
            self._noted[message] = time.monotonic()
            self._observer.note(message)

    def check_tokens(self) -> None:
        used, cap = self._dataset.tokens, self._job.max_total_tokens
        if cap and used >= cap and not self.lineup.done:
            advice = "What had finished is stored. Raise it and run the job again to go on."
            raise TokenCapError(f"The job has used {used} tokens, and `max_total_tokens` is {cap}. {advice}")

    def tick(self, placement: Placement, building: list[str]) -> None:
        self.check_tokens()
        if self._shares_scratch_disk and placement.running and is_full(self._job.output):
            return  # A policy may have filled it, for a while. If it stays full, the actors stop the run.
        self._dataset.flush_if_due()
        if (now := time.monotonic()) - self._published >= _PROGRESS_SECONDS:
            self._published = now
            self._load = {"running": placement.running, "nodes": placement.nodes, "slots": placement.slots}
            self._publish("running", building)

    def conclude(self) -> None:
        self._dataset.flush()
        self._load["running"] = 0
        self._publish("finished" if self.lineup.done and not self.lineup.halted else "stopped")

    def _publish(self, state: Literal["running", "finished", "stopped"], building: Sequence[str] = ()) -> None:
        dataset, plan = self._dataset, self.lineup
        progress = Progress(
            state=state,
            stored=dataset.n_rollouts,
            known=plan.total,
            expected=plan.total if state == "finished" else plan.expected,
            per_second=self._pace.given(self._finished) if self._finished or self._load.get("running") else 0,
            errors=dict(dataset.errors),
            tokens=dataset.tokens,
            set_aside=self._set_aside,
            building=list(building),
            **self._load,
        )
        self._observer.progress(progress)
        dataset.store_status(asdict(progress), now=state != "running")

    def _forced(self, assignment: Assignment, prepared: PreparedTask) -> Decision | None:
        if self._job.branch and (arm := assignment.spec.arm or "").startswith(GIVEN):
            policy_input = PolicyInput(prepared.task, prepared.params, assignment.prefix, start=0, seed=0)
            return decision_for(
                policy_input, self._job.branch.actions.given[int(arm.removeprefix(GIVEN))], literal=True
            )
        return Decision.repeating(turn) if (turn := turn_to_repeat(assignment)) else None

    def _drop(self, task: TaskKey, error: RolloutError) -> None:
        """An interrupted collection stays as it is, for a later run to go on with."""
        dropped = [each.spec for each in self.lineup.abandon(task) if each.spec.state or not each.start]
        self._dataset.add_unstarted([failure(spec, error).rollout for spec in dropped])
        if self.lineup.add_branches():  # An error row can complete a round, which asks for the next.
            self._drop(task, error)

    def _watch_for_failing(self, rollout: Rollout) -> None:
        task = rollout.spec.task
        if rollout.error not in _NOT_THE_TASKS:
            self._failures[task] = self._failures[task] + 1 if rollout.error else 0
        if task in self._failing:
            self._drop(task, self._failing[task])
        elif self._failures[task] >= MAX_FAILURES:
            cause = f"{MAX_FAILURES} of its rollouts in a row failed, the last with {rollout.error}."
            self._failing[task] = SetAsideError(f"{cause} The next run tries it again.")
            self.give_up(task, self._failing[task])

    def _hold(self, state: SavedState) -> None:
        if self._pruner and state.checkpoint.snapshot_id:
            self._pruner.hold(state.rollout_id, state.checkpoint.snapshot_id)
