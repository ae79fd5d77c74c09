"""What a task's rollout takes of a node, and so how many a node holds where the job does not say."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from llenvs_ray.core.allocation import Resources, own_resources
from llenvs_ray.tasks.task import Task

_CPU_SHARE = 0.5
"""A rollout waits about as much as it computes: for its model, and for its container to start."""
_DEFAULT_MEMORY_MB = 512
_MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class Requirements:
    containers: int = 0
    cpus: float = 0
    memory_mb: float = 0

    @classmethod
    def of(cls, task: Task, containers: int = 1) -> Self:
        """A sidecar or a copy for grading counts as much memory as the task's own container."""
        config = task.harbor.config.environment
        memory_mb = (config.memory_mb or _DEFAULT_MEMORY_MB) * containers / _MEMORY_SHARE
        return cls(containers, max(config.cpus or 1, 1) * _CPU_SHARE, memory_mb)

    def plus(self, other: "Requirements", times: int = 1) -> "Requirements":
        return Requirements(
            self.containers + times * other.containers,
            self.cpus + times * other.cpus,
            self.memory_mb + times * other.memory_mb,
        )

    def times_in(self, resources: Resources) -> int:
        return max(1, int(min(resources.cpus / self.cpus, resources.memory_mb / self.memory_mb)))


SMALLEST = Requirements(1, _CPU_SHARE, 1)


def default_capacity(tasks: Iterable[Task]) -> int:
    """For work on this machine alone."""
    return min(Requirements.of(task).times_in(own_resources()) for task in tasks)
