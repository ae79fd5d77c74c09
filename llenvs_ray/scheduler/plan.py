"""A job's rollouts: its collections, the branches that its studies ask for, and what a resumed run has left."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol

from llenvs_ray.core.config import Job
from llenvs_ray.core.ids import digest
from llenvs_ray.core.records import CONFIRM_TAKEN, SAMPLED, TAKEN, Rollout, RolloutSpec, SavedState, TaskKey, Turn
from llenvs_ray.dataset.arms import Arm
from llenvs_ray.dataset.studies import Studies
from llenvs_ray.scheduler.lineup import Assignment, RolloutQueue, Trail


class Record(Protocol):
    """What earlier runs stored, or `branch.from` brought in. It learns of each new row before the plan does."""

    studies: Studies
    n_rollouts: int
    earlier_collections: set[str]

    def prefixes(self, rollout_ids: Collection[str], /) -> Mapping[str, list[Turn]]: ...

    def first_turns(self, rollout_ids: Collection[str], /) -> Mapping[str, Turn]: ...


class Plan(RolloutQueue):
    def __init__(self, job: Job, tasks: Iterable[TaskKey], record: Record) -> None:
        super().__init__(tasks, job.seed)
        self._job, self._studies, self._finished = job, record.studies, record.earlier_collections
        self._policy_id, self._branch_policy_id = job.policy.policy_id, job.branch_policy.policy_id
        self._collections = 0 if job.source else job.collect.trajectories_per_task
        self._planned = len(self._queues) * self._collections
        self.total = record.n_rollouts + self._planned - (0 if job.source else len(self._finished))
        """The rollouts known so far. It grows as branches are asked for."""
        self.left: Counter[str] = Counter()
        """For each trajectory that has begun, its unfinished rollouts: itself and its branches."""
        self._trails: dict[str, Trail] = {}
        self._resume(record)

    @property
    def expected(self) -> int:
        """The total, if the trajectories still to come have as many branches as those that have begun."""
        if not (self._planned and (begun := self._studies.n_begun)):
            return self.total
        return self._planned + round((self.total - self._planned) * max(self._planned / begun, 1))

    def saved(self, state: SavedState, turn: Turn | None) -> None:
        trail = self._trails[state.rollout_id] = self._running[state.rollout_id].trail
        trail.turns += [turn] if turn else []
        trail.states.append(state)
        self.left[state.rollout_id] += state.step == 0
        self.add_branches()

    def stored(self, rollout: Rollout) -> str | None:
        """Returns the rollout's trajectory if nothing more will start from its states."""
        spec = rollout.spec
        trajectory = spec.state.rollout_id if spec.state else spec.rollout_id
        if (trail := self._trails.get(trajectory)) and rollout.turns and not rollout.turns[0].forced:
            if not spec.state:
                trail.turns.append(rollout.turns[0])
            elif spec.arm and spec.arm.startswith(SAMPLED):
                trail.sampled[spec.first_step, spec.arm] = rollout.turns[0]
        self.add_branches()
        self.left[trajectory] -= 1
        if self.left[trajectory] > 0:
            return None
        del self.left[trajectory]
        self._trails.pop(trajectory, None)
        self._studies.close(trajectory)
        return trajectory

    def add_branches(self) -> bool:
        """Queue those that are newly asked for. False if there are none."""
        for arm, count, indices in (wanted := self._studies.hand_out()):
            self._queue(arm, count, indices)
        return bool(wanted)

    def _queue(self, arm: Arm, count: int, indices: Iterator[int]) -> None:
        state, policy_id, trail = arm.state, self._branch_policy_id, self._trails[arm.state.rollout_id]
        # A state's id covers the seed of the job that collected it, which is not this one's under `branch.from`.
        more = [self._job.seed] * bool(self._job.source) + [arm.name] * bool(arm.name)

        def spec(index: int) -> RolloutSpec:
            rollout_id = digest("branch", state.state_id, policy_id, index, *more)
            return RolloutSpec(rollout_id, state.task, policy_id, index, state, arm.name)

        self.total += count
        self.left[state.rollout_id] += count
        self.add(state.task, (Assignment(spec(index), trail) for index in indices))

    def _collection(self, task: TaskKey, index: int) -> RolloutSpec:
        return RolloutSpec(
            digest("collect", self._job.seed, task, self._policy_id, index), task, self._policy_id, index
        )

    def _resume(self, record: Record) -> None:
        begun, wanted = self._studies.by_trajectory, self._studies.hand_out()
        own = {
            spec.rollout_id: spec
            for task in {study.states[0].task for study in begun.values()}
            for spec in (self._collection(task, index) for index in range(self._collections))
        }
        unfinished = (own.keys() & begun.keys()) - self._finished
        prefixes = record.prefixes(needed := unfinished | {arm.state.rollout_id for arm, *_ in wanted})
        taken: Counter[TaskKey] = Counter()
        for rollout_id in sorted(needed):
            states = begun[rollout_id].states
            index = own[rollout_id].index if rollout_id in own else taken[states[0].task]
            taken[states[0].task] += 1
            self._trails[rollout_id] = trail = Trail(index, prefixes.get(rollout_id, []), list(states))
            if rollout_id in unfinished:
                self.left[rollout_id] = 1
                self.add(states[0].task, iter([Assignment(own[rollout_id], trail)]))
        for rollout_id in begun.keys() - needed:
            self._studies.close(rollout_id)
        self._recall_actions(record)
        for each in wanted:
            self._queue(*each)
        for task in self._queues:
            self.add(task, self._fresh(task, unfinished))

    def _recall_actions(self, record: Record) -> None:
        """Those that branches may have to repeat, and that no prefix has."""
        studies = [self._studies.by_trajectory[rollout_id] for rollout_id in self._trails]
        arms = [arm for study in studies for arm in study.arms.values() if (arm.name or "").startswith(SAMPLED)]
        examples = {arm.example: arm for arm in arms if arm.example and not arm.stopped_by}
        ended = self._trails.keys() & self._finished if self._job.branch and self._job.branch.repeats_actions else set()
        for rollout_id, turn in record.first_turns(ended | examples.keys()).items():
            if arm := examples.get(rollout_id):
                self._trails[arm.state.rollout_id].sampled[arm.state.step, arm.name or ""] = turn
            else:
                self._trails[rollout_id].turns.append(turn)

    def _fresh(self, task: TaskKey, begun: Collection[str]) -> Iterator[Assignment]:
        for index in range(self._collections):
            spec = self._collection(task, index)
            if spec.rollout_id not in self._finished and spec.rollout_id not in begun:
                yield Assignment(spec, Trail(index))


def turn_to_repeat(assignment: Assignment) -> Turn | None:
    spec, trail = assignment.spec, assignment.trail
    if spec.arm in (TAKEN, CONFIRM_TAKEN):
        return trail.turns[spec.first_step]
    return trail.sampled.get((spec.first_step, spec.arm or ""))
