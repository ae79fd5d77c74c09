"""A given list of rollouts through the driver, with the results kept in memory."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llenvs_ray.actors.messages import Saved, Work, failure
from llenvs_ray.core.errors import RolloutError
from llenvs_ray.core.policy_config import PolicyConfig
from llenvs_ray.core.records import Planned, Rollout, TaskKey
from llenvs_ray.scheduler.lineup import Assignment, Lineup, Trail
from llenvs_ray.scheduler.placement import Placement
from llenvs_ray.shell.stage import Stage


@dataclass(frozen=True)
class Request:
    planned: Planned
    work: Callable[..., Work]
    """Takes the `attempt` and the `stage`."""


class Batch:
    def __init__(
        self, requests: Sequence[Request], *policies: PolicyConfig, note: Callable[[str], None] = warnings.warn
    ) -> None:
        self._requests, self._note = requests, note
        self.policies = policies
        self.lineup = Lineup({request.planned.task for request in requests}, seed=0)
        for request in requests:
            self.lineup.add(request.planned.task, iter([Assignment(request.planned, Trail(0))]))
        self.results: dict[int, Rollout] = {}
        """By `planned.index`, which is a request's place in the list."""

    def work(self, assignment: Assignment, stage: Stage) -> Work:
        return self._requests[assignment.planned.index].work(attempt=assignment.attempt, stage=stage)

    async def prepare(self, stage: Stage) -> Stage:
        return stage

    def give_up(self, task: TaskKey, error: RolloutError) -> None:
        for assignment in self.lineup.abandon(task):
            self.finished(failure(assignment.planned, error).rollout)

    def saved(self, event: Saved) -> None:
        pass

    def finished(self, rollout: Rollout) -> None:
        self.results[rollout.planned.index] = rollout

    def spent(self, tokens: int | None) -> None:
        pass

    def note(self, message: str) -> None:
        self._note(message)

    def tick(self, placement: Placement, building: list[str]) -> None:
        pass
