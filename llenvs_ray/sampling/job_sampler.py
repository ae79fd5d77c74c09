"""Plans all of a job's rollouts: its collections, the branches that are wanted, and what a resumed run has left."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from llenvs_ray.core.config import Job
from llenvs_ray.core.ids import digest
from llenvs_ray.core.records import TaskKey, Turn
from llenvs_ray.core.rollouts import CONFIRM_TAKEN, SAMPLED, TAKEN, Rollout, RolloutSpec
from llenvs_ray.core.states import SavedState
from llenvs_ray.sampling.arms import Arm
from llenvs_ray.sampling.branch_sampler import BranchSampler


class StoredWork(Protocol):
    """What earlier runs stored, or `branch.from` brought in."""

    branches: BranchSampler
    """It has seen every stored row, and must see each new one before the `JobSampler` does."""
    n_rollouts: int
    finished_collections: set[str]

    def read_trajectories(self, rollout_ids: Collection[str], /) -> Mapping[str, list[SavedState]]: ...

    def read_first_turns(self, rollout_ids: Collection[str], /) -> Mapping[str, Turn]: ...


class PlannedRollout(NamedTuple):
    spec: RolloutSpec
    start: SavedState | None
    """A branch's state, or the last state of an interrupted collection."""
    repeats: Turn | None
    """The turn whose action it must repeat first."""
    priority: tuple[int, int, str]
    """Trajectories go in order. The states of one take turns, in an order that the ids shuffle."""


@dataclass
class _Trajectory:
    """A trajectory that has begun. It is kept until nothing more will start from it."""

    index: int
    states: list[SavedState] = field(default_factory=list)
    last_turn: Turn | None = None
    """The turn that ended it, which led to no state."""
    sampled: dict[tuple[int, str], Turn] = field(default_factory=dict)
    """The first turn of each arm that has sampled one, by the arm's step and name."""
    n_unfinished: int = 0
    """Of the collection itself and its branches."""

    def turn_to_repeat(self, step: int, arm: str | None) -> Turn | None:
        if arm in (TAKEN, CONFIRM_TAKEN):
            return self.states[step + 1].turn if step + 1 < len(self.states) else self.last_turn
        return self.sampled.get((step, arm or ""))


class JobSampler:
    def __init__(self, job: Job, tasks: Iterable[TaskKey], stored: StoredWork) -> None:
        self._job, self._branches, self._finished = job, stored.branches, stored.finished_collections
        self._policy_id, self._branch_policy_id = job.policy.policy_id, job.branch_policy.policy_id
        self._per_task = 0 if job.source else job.collect.trajectories_per_task
        self._n_collections = len(tasks := list(tasks)) * self._per_task
        self.total = stored.n_rollouts + self._n_collections - (0 if job.source else len(self._finished))
        """How many rollouts are known so far. It grows as branches are asked for."""
        self.open_trajectories: dict[str, _Trajectory] = {}
        self._unbegun: dict[str, int] = {}
        """The index of each collection that was handed out and has saved no state yet."""
        self._wanted: list[tuple[TaskKey, Iterator[PlannedRollout]]] = []
        self._n_unfinished_branches = Counter[TaskKey]()
        self._resume(tasks, stored)

    @property
    def expected(self) -> int:
        """What `total` will be if the trajectories still to come get as many branches as those that have begun."""
        if not (self._n_collections and (begun := self._branches.n_trajectories)):
            return self.total
        return self._n_collections + round((self.total - self._n_collections) * max(self._n_collections / begun, 1))

    def take_wanted(self) -> list[tuple[TaskKey, Iterator[PlannedRollout]]]:
        """Return the rollouts that are newly wanted, as lazy streams that are each in order of priority."""
        self._plan_new_branches()
        wanted, self._wanted = self._wanted, []
        return wanted

    def add_state(self, state: SavedState) -> None:
        rollout_id = state.key.rollout_id
        if state.step == 0:
            self.open_trajectories[rollout_id] = _Trajectory(self._unbegun.pop(rollout_id), n_unfinished=1)
        self.open_trajectories[rollout_id].states.append(state)

    def add_rollout(self, rollout: Rollout) -> bool:
        """Returns whether nothing more will start from the states of the rollout's trajectory."""
        spec = rollout.spec
        self._n_unfinished_branches[spec.task] -= bool(spec.state)
        if not (trajectory := self.open_trajectories.get(spec.trajectory_id)):
            self._unbegun.pop(spec.rollout_id, None)
            return True
        if rollout.turns and not rollout.turns[0].forced:
            if not spec.state:
                trajectory.last_turn = rollout.turns[0]
            elif spec.arm and spec.arm.startswith(SAMPLED):
                trajectory.sampled[spec.first_step, spec.arm] = rollout.turns[0]
        self._plan_new_branches()
        trajectory.n_unfinished -= 1
        if trajectory.n_unfinished:
            return False
        del self.open_trajectories[spec.trajectory_id]
        self._branches.close(spec.trajectory_id)
        return True

    def start_over(self, task: TaskKey, n_stored_branches: int) -> None:
        """Plan a task from its beginning, with the same ids. `StoredWork` must have discarded the task's rows."""
        self.total -= n_stored_branches + self._n_unfinished_branches.pop(task, 0)
        self.open_trajectories = {
            rollout_id: each for rollout_id, each in self.open_trajectories.items() if each.states[0].key.task != task
        }
        self._wanted = [(other, stream) for other, stream in self._wanted if other != task]
        self._wanted.append((task, self._new_collections(task, ())))

    def _plan_new_branches(self) -> None:
        for arm, count, indices in self._branches.hand_out():
            self._plan_branches(arm, count, indices)

    def _plan_branches(self, arm: Arm, count: int, indices: Iterator[int]) -> None:
        state, policy_id = arm.state, self._branch_policy_id
        trajectory = self.open_trajectories[state.rollout_id]
        # A state's id covers the seed of the job that collected it, which under `branch.from` is another job.
        extra = [self._job.seed] * bool(self._job.source) + [arm.name] * bool(arm.name)

        def planned(index: int) -> PlannedRollout:
            rollout_id = digest("branch", state.state_id, policy_id, index, *extra)
            spec = RolloutSpec(rollout_id, state.task, policy_id, index, state, arm.name)
            repeats = trajectory.turn_to_repeat(state.step, arm.name)
            return PlannedRollout(spec, trajectory.states[state.step], repeats, (trajectory.index, index, rollout_id))

        self.total += count
        self._n_unfinished_branches[state.task] += count
        trajectory.n_unfinished += count
        self._wanted.append((state.task, map(planned, indices)))

    def _collection(self, task: TaskKey, index: int) -> RolloutSpec:
        return RolloutSpec(
            digest("collect", self._job.seed, task, self._policy_id, index), task, self._policy_id, index
        )

    def _new_collections(self, task: TaskKey, begun: Collection[str]) -> Iterator[PlannedRollout]:
        for index in range(self._per_task):
            spec = self._collection(task, index)
            if spec.rollout_id not in self._finished and spec.rollout_id not in begun:
                self._unbegun[spec.rollout_id] = index
                yield PlannedRollout(spec, None, None, (index, -1, spec.rollout_id))

    def _resume(self, tasks: list[TaskKey], stored: StoredWork) -> None:
        """Load the trajectories that are unfinished or still want branches, and plan what is missing."""
        begun, wanted = self._branches.by_trajectory, self._branches.hand_out()
        own = {
            spec.rollout_id: spec
            for task in {sampler.states[0].task for sampler in begun.values()}
            for spec in (self._collection(task, index) for index in range(self._per_task))
        }
        interrupted = (own.keys() & begun.keys()) - self._finished
        needed = interrupted | {arm.state.rollout_id for arm, *_ in wanted}
        seen_of_task: Counter[TaskKey] = Counter()
        for rollout_id, states in sorted(stored.read_trajectories(needed).items()):
            task = states[0].key.task
            index = own[rollout_id].index if rollout_id in own else seen_of_task[task]
            seen_of_task[task] += 1
            self.open_trajectories[rollout_id] = _Trajectory(index, states, n_unfinished=rollout_id in interrupted)
            if rollout_id in interrupted:
                resumed = PlannedRollout(own[rollout_id], states[-1], None, (index, -1, rollout_id))
                self._wanted.append((task, iter([resumed])))
        for rollout_id in begun.keys() - needed:
            self._branches.close(rollout_id)
        self._load_turns_to_repeat(stored)
        for arm, count, indices in wanted:
            self._plan_branches(arm, count, indices)
        self._wanted += [(task, self._new_collections(task, interrupted)) for task in tasks]

    def _load_turns_to_repeat(self, stored: StoredWork) -> None:
        """Read the turns that branches may have to repeat and that led to no saved state."""
        samplers = [self._branches.by_trajectory[rollout_id] for rollout_id in self.open_trajectories]
        arms = [arm for sampler in samplers for arm in sampler.arms.values() if (arm.name or "").startswith(SAMPLED)]
        examples = {arm.example: arm for arm in arms if arm.example and not arm.stopped_by}
        repeats_actions = bool(self._job.branch and self._job.branch.repeats_actions)
        ended = self.open_trajectories.keys() & self._finished if repeats_actions else set()
        for rollout_id, turn in stored.read_first_turns(ended | examples.keys()).items():
            if arm := examples.get(rollout_id):
                self.open_trajectories[arm.state.rollout_id].sampled[arm.state.step, arm.name or ""] = turn
            else:
                self.open_trajectories[rollout_id].last_turn = turn
