"""What a rollout takes of a node. Unless a job sets `max_containers`, this decides how many a node runs at once."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple, Self

from llenvs_ray.core.allocation import Resources
from llenvs_ray.sandbox.prepared_task import PreparedTask

SLOTS_PER_WORKER = 16
"""A worker costs far more than a container, and spends most of its time waiting."""
_CPU_SHARE = 0.5
"""A rollout waits about as much as it computes: for its model, and for its container to start."""
_IDLE_CPU_SHARE = _CPU_SHARE / 8
"""For an episode that a caller steps. A trainer keeps a whole batch of those open while its model runs."""
_DEFAULT_MEMORY_MB = 512
_MEMORY_SHARE = 0.8


class Requirements(NamedTuple):
    containers: float = 0
    cpus: float = 0
    memory_mb: float = 0

    @classmethod
    def of(cls, prepared: PreparedTask, containers: int, *, is_idle: bool = False) -> Self:
        """A sidecar or a copy for grading counts as much memory as the task's own container."""
        task = prepared.task
        memory_mb = (task.memory_mb or _DEFAULT_MEMORY_MB) * containers / _MEMORY_SHARE
        return cls(containers, max(task.cpus or 1, 1) * (_IDLE_CPU_SHARE if is_idle else _CPU_SHARE), memory_mb)

    @classmethod
    def mean(cls, several: Collection["Requirements"]) -> Self:
        return cls(*(fmean(getattr(each, name) for each in several) for name in ("containers", "cpus", "memory_mb")))

    def plus(self, other: "Requirements", times: int = 1) -> "Requirements":
        return Requirements(
            self.containers + times * other.containers,
            self.cpus + times * other.cpus,
            self.memory_mb + times * other.memory_mb,
        )

    def times_in(self, resources: Resources) -> int:
        return max(1, int(min(resources.cpus / self.cpus, resources.memory_mb / self.memory_mb)))


SMALLEST = Requirements(1, _CPU_SHARE, 1)


def share_of(max_containers: int, resources: Resources, all_cpus: float) -> int:
    """Return a node's part of the containers, in proportion to its CPUs."""
    return math.ceil(max_containers * resources.cpus / max(all_cpus, resources.cpus))


def worker_count(
    node: Resources, nodes: Sequence[Resources], max_containers: int | None, max_workers: int | None
) -> int:
    """Return how many workers one of the nodes gets. `max_workers` is for all nodes, but each gets at least one."""
    slots = share_of(max_containers, node, sum(n.cpus for n in nodes)) if max_containers else SMALLEST.times_in(node)
    wanted = math.ceil(slots / SLOTS_PER_WORKER)
    return min(wanted, max(max_workers // max(len(nodes), 1), 1)) if max_workers else wanted
