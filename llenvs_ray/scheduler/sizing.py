"""How many containers this machine holds at once, where the job does not say."""

import os
from collections.abc import Iterable

from llenvs_ray.tasks.task import Task

_PER_CPU = 2
"""A rollout waits about as much as it computes: for its model, and for its container to start."""
_DEFAULT_MEMORY_MB = 512
_MEMORY_SHARE = 0.8


def default_capacity(tasks: Iterable[Task]) -> int:
    memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20
    largest_mb = max(task.harbor.config.environment.memory_mb or _DEFAULT_MEMORY_MB for task in tasks)
    return max(1, min(_PER_CPU * len(os.sched_getaffinity(0)), int(_MEMORY_SHARE * memory_mb / largest_mb)))
