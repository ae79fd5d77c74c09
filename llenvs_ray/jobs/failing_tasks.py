"""Notices a task whose rollouts keep failing, so that it does not use up the job's time and tokens."""

from collections import Counter

from llenvs_ray.core.errors import (
    DISTURBANCES,
    ModelError,
    ModelUnreachableError,
    NeverActedError,
    NodeLostError,
    SetAsideError,
    UnfaithfulRestoreError,
)
from llenvs_ray.core.records import TaskKey
from llenvs_ray.core.rollouts import Rollout

MAX_FAILURES = 10
_UNRELATED_ERRORS = (
    *(ModelError.code, ModelUnreachableError.code, NodeLostError.code, *DISTURBANCES),
    *(UnfaithfulRestoreError.code, NeverActedError.code),
)
"""These come from the model, the node or a single state, and say nothing about the task's other rollouts."""


class FailingTasks:
    def __init__(self) -> None:
        self._in_a_row: Counter[TaskKey] = Counter()

    def forget(self, task: TaskKey) -> None:
        del self._in_a_row[task]

    def add(self, rollout: Rollout) -> SetAsideError | None:
        """Count a finished rollout, and return the error for its task's remaining ones if they should not be played."""
        task = rollout.spec.task
        if rollout.error not in _UNRELATED_ERRORS:
            self._in_a_row[task] = self._in_a_row[task] + 1 if rollout.error else 0
        if self._in_a_row[task] < MAX_FAILURES:
            return None
        cause = f"{MAX_FAILURES} of its rollouts in a row failed, the last with {rollout.error}."
        return SetAsideError(f"{cause} The next run tries it again.")
