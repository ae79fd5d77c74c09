"""Decides the branches of all of a job's trajectories, as their states and results come in."""

from collections.abc import Collection, Iterator

from llenvs_ray.core.config import Job
from llenvs_ray.core.rows import Row
from llenvs_ray.core.states import StateKey
from llenvs_ray.sampling.arms import Arm
from llenvs_ray.sampling.estimates import derived_rows
from llenvs_ray.sampling.trajectory_sampler import TrajectorySampler


class BranchSampler:
    def __init__(self, job: Job) -> None:
        self._job, self._policy_column = job, {"policy_id": job.branch_policy.policy_id}
        self.by_trajectory: dict[str, TrajectorySampler] = {}
        """The samplers of the trajectories that are not closed."""
        self.n_trajectories = 0
        self._wanting: dict[Arm, None] = {}
        self._changed: dict[str, TrajectorySampler] = {}

    def add_state(self, state: StateKey) -> None:
        if state.step == 0:
            sampler = TrajectorySampler(self._job.branch, self._job.seed, self._wanting.setdefault)
            self.by_trajectory[state.rollout_id] = sampler
            self.n_trajectories += 1
        self._changed[state.rollout_id] = sampler = self.by_trajectory[state.rollout_id]
        sampler.add_state(state)

    def add_rollout(self, row: Row) -> None:
        if sampler := self.by_trajectory.get(trajectory_id := row["parent_rollout_id"] or row["rollout_id"]):
            sampler.add_rollout(row)
            self._changed[trajectory_id] = sampler

    def close(self, trajectory_id: str) -> None:
        """Forget a trajectory that will get no more states or rollouts."""
        self.by_trajectory.pop(trajectory_id, None)

    def discard(self, trajectory_ids: Collection[str]) -> None:
        """Undo all that was added of these trajectories."""
        self.n_trajectories -= len(trajectory_ids)
        for arm in [arm for arm in self._wanting if arm.state.rollout_id in trajectory_ids]:
            del self._wanting[arm]
        for trajectory_id in trajectory_ids:
            self.by_trajectory.pop(trajectory_id, None)
            self._changed.pop(trajectory_id, None)

    def hand_out(self) -> list[tuple[Arm, int, Iterator[int]]]:
        """Return the branches that are newly wanted: each arm, with their number and their indices."""
        wanted = [(arm, *arm.hand_out()) for arm in self._wanting]
        self._wanting.clear()
        return [each for each in wanted if each[1]]

    def changed_estimates(self) -> Iterator[tuple[str, dict[str, list[Row]]]]:
        """Yield each trajectory that has changed since the last call, with its rows in each derived table."""
        changed, self._changed = self._changed, {}
        for trajectory_id, sampler in changed.items() if self._job.environment.params.verify else ():
            tables = derived_rows(sampler)
            yield trajectory_id, {name: [row | self._policy_column for row in rows] for name, rows in tables.items()}
