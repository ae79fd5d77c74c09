"""A job's rollouts: its collections, the branches of each state as it is saved, and what a resumed run has left."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from llenvs_ray.core.config import Job
from llenvs_ray.core.ids import digest
from llenvs_ray.core.records import Planned, SavedState, TaskKey, Turn
from llenvs_ray.scheduler.lineup import Assignment, Lineup, Trail


class Plan(Lineup):
    def __init__(
        self,
        job: Job,
        tasks: Iterable[TaskKey],
        states: Iterable[SavedState] = (),
        finished: Collection[str] = (),
        load_prefixes: Callable[[Collection[str]], Mapping[str, list[Turn]]] = lambda _: {},
    ) -> None:
        """`states` and `finished` are what earlier runs stored."""
        super().__init__(tasks, job.seed)
        self._job, self._finished = job, finished
        self._policy_id, self._branch_policy_id = job.policy.policy_id, job.branch_policy.policy_id
        self.total = len(self._queues) * job.collect.trajectories_per_task
        """The rollouts known so far. It grows as states are saved."""
        self._resume(states, load_prefixes)

    def saved(self, state: SavedState, turn: Turn | None) -> None:
        trail = self._running[state.rollout_id].trail
        trail.turns += [turn] if turn else []
        trail.last = state
        self._add_branches(state, trail)

    def _collection(self, task: TaskKey, index: int) -> Planned:
        return Planned(digest("collect", self._job.seed, task, self._policy_id, index), task, self._policy_id, index)

    def _branches(self, state: SavedState) -> Iterator[Planned]:
        branch, policy_id = self._job.branch, self._branch_policy_id
        for index in range(branch.rollouts_per_state if branch and branch.covers(state.step) else 0):
            rollout_id = digest("branch", state.state_id, policy_id, index)
            if rollout_id not in self._finished:
                yield Planned(rollout_id, state.task, policy_id, index, state)

    def _add_branches(self, state: SavedState, trail: Trail) -> None:
        branch = self._job.branch
        self.total += branch.rollouts_per_state if branch and branch.covers(state.step) else 0
        self.add(state.task, (Assignment(planned, trail) for planned in self._branches(state)))

    def _resume(
        self, states: Iterable[SavedState], load_prefixes: Callable[[Collection[str]], Mapping[str, list[Turn]]]
    ) -> None:
        begun: dict[str, list[SavedState]] = defaultdict(list)
        for state in sorted(states, key=lambda state: state.step):
            begun[state.rollout_id].append(state)
        prefixes = load_prefixes(
            {
                rollout_id
                for rollout_id, saved in begun.items()
                if rollout_id not in self._finished or any(next(self._branches(state), None) for state in saved)
            }
        )
        count, begun_tasks = self._job.collect.trajectories_per_task, {saved[0].task for saved in begun.values()}
        for task in self._queues:
            for index in range(count if task in begun_tasks else 0):
                planned = self._collection(task, index)
                if saved := begun.get(planned.rollout_id):
                    trail = Trail(index, prefixes.get(planned.rollout_id, []), saved[-1])
                    for state in saved:
                        self._add_branches(state, trail)
                    if planned.rollout_id not in self._finished:
                        self.add(task, iter([Assignment(planned, trail)]))
            self.add(task, self._fresh(task, begun))

    def _fresh(self, task: TaskKey, begun: Collection[str]) -> Iterator[Assignment]:
        for index in range(self._job.collect.trajectories_per_task):
            planned = self._collection(task, index)
            if planned.rollout_id not in self._finished and planned.rollout_id not in begun:
                yield Assignment(planned, Trail(index))
