"""A given list of rollouts through the driver, with the results kept in memory."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llenvs_ray.actors.messages import Saved, Work, failure
from llenvs_ray.core.errors import RolloutError
from llenvs_ray.core.policy_config import PolicyConfig
from llenvs_ray.core.records import Rollout, RolloutSpec, TaskKey
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.scheduler.lineup import Assignment, RolloutQueue, Trail
from llenvs_ray.scheduler.placement import Placement


@dataclass(frozen=True)
class Request:
    spec: RolloutSpec
    work: Callable[..., Work]
    """Takes the `attempt` and the `stage`."""


class Batch:
    def __init__(
        self, requests: Sequence[Request], *policies: PolicyConfig, note: Callable[[str], None] = warnings.warn
    ) -> None:
        self._requests, self._note = requests, note
        self.policies = policies
        self.lineup = RolloutQueue({request.spec.task for request in requests}, seed=0)
        for request in requests:
            self.lineup.add(request.spec.task, iter([Assignment(request.spec, Trail(0))]))
        self.results: dict[int, Rollout] = {}
        """By `planned.index`, which is a request's place in the list."""

    def work(self, assignment: Assignment, prepared: PreparedTask) -> Work:
        return self._requests[assignment.spec.index].work(attempt=assignment.attempt, prepared=prepared)

    async def prepare(self, prepared: PreparedTask) -> PreparedTask:
        return prepared

    def give_up(self, task: TaskKey, error: RolloutError) -> None:
        for assignment in self.lineup.abandon(task):
            self.finished(failure(assignment.spec, error).rollout)

    def saved(self, event: Saved) -> None:
        pass

    def finished(self, rollout: Rollout) -> None:
        self.results[rollout.spec.index] = rollout

    def spent(self, tokens: int | None) -> None:
        pass

    def note(self, message: str) -> None:
        self._note(message)

    def tick(self, placement: Placement, building: list[str]) -> None:
        pass
