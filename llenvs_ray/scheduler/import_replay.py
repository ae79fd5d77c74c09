"""Replays imported trajectories once, so that a job branches from states that were saved here.

Each is played like a collection whose actions are given. It is stored whole, with the outputs and snapshots of the
replay, and only once the replay has earned the recorded reward.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

from llenvs_ray.actors.messages import Saved, Work
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError, VerifierError
from llenvs_ray.core.params import MAX_STEPS
from llenvs_ray.core.policy_config import ScriptedConfig
from llenvs_ray.core.records import Rollout, RolloutSpec
from llenvs_ray.dataset.images import StoredImages
from llenvs_ray.dataset.imported import Import
from llenvs_ray.dataset.source import why_out_of_budget
from llenvs_ray.dataset.tables import Row, rollout_row
from llenvs_ray.dataset.writer import Dataset
from llenvs_ray.env.written_commands import NotReplayableError
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.scheduler.batch import Batch, Request
from llenvs_ray.scheduler.client import Observer
from llenvs_ray.scheduler.driver import Driver
from llenvs_ray.scheduler.placement import Placement
from llenvs_ray.scheduler.progress import Progress
from llenvs_ray.tasks.task import Task

_THEN_SUBMIT = ScriptedConfig(type="scripted", commands=[])
"""Ends a replay whose actions did not end it. That last step is not stored."""
_UNLIMITED: dict[str, Any] = {
    "max_steps": MAX_STEPS,
    "trajectory_timeout": None,
    "agent_timeout": None,
    "continue_until_timeout": False,
    "extra_rewards": [],
}
"""The job's budgets and hooks are for its branches."""


class Absences:
    """The imports that are not in a dataset. Each has a `name` and a `reason`, by its rollout id."""

    def __init__(self, dataset: Dataset) -> None:
        stored, self._dataset = dataset.replays(), dataset
        self.left_out: dict[str, Row] = stored.get("left_out", {})
        self.waiting: dict[str, Row] = stored.get("waiting", {})
        """Their replay failed or never began, and the next run tries it again."""
        self.settled = self.left_out.keys() | {state.rollout_id for state in dataset.earlier_states}
        self.waiting = {key: note for key, note in self.waiting.items() if key not in self.settled}

    @property
    def reasons(self) -> dict[str, str]:
        return {each["name"]: each["reason"] for each in (self.left_out | self.waiting).values()}

    @property
    def fail_the_run(self) -> bool:
        return bool(self.waiting or (self.left_out and not self._dataset.earlier_states))

    def store(self) -> None:
        self._dataset.store_replays({"left_out": self.left_out, "waiting": self.waiting})


async def replay_imports(
    job: Job, runtimes: Mapping[str, Runtime], tasks: Sequence[Task], dataset: Dataset, observer: Observer
) -> Absences:
    """Stores the imports of `branch.from` that no earlier run has settled, and names those that stay out."""
    absences = Absences(dataset)
    if dataset.source:
        absences.waiting = {}
    for name, reason in absences.reasons.items():
        observer.note(f"Leaving out {name}: {reason}.")
    if dataset.source and (imports := list(dataset.source.imports(absences.settled))):
        observer.note(f"Imported trajectories to replay, which saves their states: {len(imports)}")
        replays = _Replays(job, tasks, imports, dataset, absences, observer)
        params = job.environment.params.model_copy(update=_UNLIMITED)
        driver = Driver(replays, runtimes, job.environment.model_copy(update={"params": params}), tasks)
        try:
            await driver.run(job.cluster, job.snapshots.cache_bytes, [job.output])
        except BaseException:
            replays.publish("stopped")
            raise
        dataset.reload()
        absences.store()
    return absences


class _Replays(Batch):
    def __init__(
        self,
        job: Job,
        tasks: Sequence[Task],
        imports: Sequence[Import],
        dataset: Dataset,
        absences: Absences,
        observer: Observer,
    ) -> None:
        self._job, self._dataset, self._absences, self._observer = job, dataset, absences, observer
        self._tasks = {task.key: task for task in tasks}
        self._images = StoredImages(job.output, dataset.earlier_states)
        self._imports = {each.rollout_id: each for each in imports}
        self._states: dict[str, list[Saved]] = {}
        """What the running replays have saved."""
        absences.waiting = {each.rollout_id: _note(each, "it has not been replayed") for each in imports}
        self._unreplayed, self._reasons = set(self._imports), dict[str, str]()
        requests: list[Request] = []
        for each in imports:
            try:
                requests.append(self._request(each, len(requests)))
            except NotReplayableError as error:
                self._leave_out(each, str(error))
        absences.store()
        super().__init__(requests, _THEN_SUBMIT, note=observer.note)

    async def prepare(self, prepared: PreparedTask) -> PreparedTask:
        return await self._images.as_saved(prepared)

    def saved(self, event: Saved) -> None:
        if event.state.step == 0:  # A further attempt starts over.
            self._states[event.state.rollout_id] = []
        self._states[event.state.rollout_id].append(event)

    def finished(self, rollout: Rollout) -> None:
        each, saved = self._imports[rollout.spec.rollout_id], self._states.pop(rollout.spec.rollout_id, [])
        if rollout.error and (rollout.error != VerifierError.code or each.has_reward):
            problem = f"its replay failed with {rollout.error}, and the next run tries again. {rollout.error_message}"
            self._leave_out(each, problem.rstrip("."), for_good=False)
        elif why := each.why_not_reproduced(rollout, self._job.environment):
            self._leave_out(each, why)
        else:
            self._store(each, saved, rollout)
        self._unreplayed.discard(each.rollout_id)

    def tick(self, placement: Placement, building: list[str]) -> None:
        self._dataset.flush_if_due()
        self.publish(
            "running", running=placement.running, nodes=placement.nodes, slots=placement.slots, building=building
        )

    def publish(self, state: Literal["running", "stopped"], **load: Any) -> None:
        stored, total = len(self._imports) - len(self._unreplayed), len(self._imports)
        progress = Progress(state=state, stored=stored, known=total, expected=total, set_aside=self._reasons, **load)
        self._observer.progress(progress)
        self._dataset.store_status(asdict(progress), now=state != "running")

    def _request(self, each: Import, index: int) -> Request:
        job, first = self._job, each.states[0]
        spec = RolloutSpec(each.rollout_id, first.task, _THEN_SUBMIT.policy_id, index)
        branched = {state.step for state in each.states if job.branch and state.step in job.branch.steps}
        work = partial(Work, spec=spec, policy=_THEN_SUBMIT, store=self._dataset.store, start=None, prefix=())
        return Request(spec, partial(work, recorded=each.decisions(), save_by=job.restore, save_at=branched))

    def _store(self, each: Import, saved: Sequence[Saved], replay: Rollout) -> None:
        turns = [*(event.turn for event in saved if event.turn), *replay.turns]
        states = each.states_as_replayed([event.state for event in saved])
        end = each.end_as_replayed(replay, turns)
        task = self._tasks[states[0].task]
        if why := why_out_of_budget(self._job, task, states, turns, rollout_row(end) if end else None):
            raise JobError(f"Cannot branch from {each.name}: {why}. A changed job needs a new `output`.")
        for state, turn in zip(states, [None, *turns], strict=False):
            self._dataset.add_state(state, turn)
        if end:
            self._dataset.add_rollout(end)
        del self._absences.waiting[each.rollout_id]

    def _leave_out(self, each: Import, reason: str, *, for_good: bool = True) -> None:
        del self._absences.waiting[each.rollout_id]
        (self._absences.left_out if for_good else self._absences.waiting)[each.rollout_id] = _note(each, reason)
        self._absences.store()
        self._unreplayed.discard(each.rollout_id)
        self._reasons[each.name] = reason
        self._observer.note(f"Leaving out {each.name}: {reason}.")


def _note(each: Import, reason: str) -> Row:
    return {"name": each.name, "reason": reason}
