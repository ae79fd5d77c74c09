"""Which rollout runs next. Pure bookkeeping: no Ray, no containers, no files.

Tasks take turns. Within a task, trajectories go in order, and a trajectory's states take turns in a shuffled order.
So whenever a run stops, it has covered all tasks and all steps about equally.

A rollout that has met two shortages on its node waits until all others have run, so that whichever keeps causing them
is gone. After a third, it runs alone.
"""

import heapq
import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from llenvs_ray.core.errors import DISTURBANCES, SHORTAGES
from llenvs_ray.core.ids import digest
from llenvs_ray.core.records import RolloutSpec, SavedState, TaskKey, Turn

MAX_ATTEMPTS = 3
MAX_SHORTAGES, MAX_DISTURBANCES = 5, 10
"""A play that the node disturbed uses up no attempt, and these bound how many of them a rollout has."""


@dataclass
class Trail:
    """A trajectory as far as it is saved. It is freed with its last rollout."""

    index: int
    turns: list[Turn] = field(default_factory=list)
    states: list[SavedState] = field(default_factory=list)
    sampled: dict[tuple[int, str], Turn] = field(default_factory=dict)
    """The first turn of each arm that has sampled one, by its step and name."""
    nodes: set[str] = field(default_factory=set)
    """Those that have played from it, and so hold its layers."""
    _marks: list[bytes] = field(default_factory=list)

    def marks_before(self, step: int) -> tuple[bytes, ...]:
        """Pickled, each of them once."""
        self._marks += [pickle.dumps(state.checkpoint) for state in self.states[len(self._marks) : step]]
        return tuple(self._marks[:step])


@dataclass(frozen=True)
class Assignment:
    spec: RolloutSpec
    trail: Trail
    attempt: int = 1
    disturbances: tuple[str, ...] = ()
    """The causes of those earlier attempts that the node disturbed."""

    @property
    def shortages(self) -> int:
        return sum(cause in SHORTAGES for cause in self.disturbances)

    @property
    def start(self) -> SavedState | None:
        return self.spec.state or next(reversed(self.trail.states), None)

    @property
    def prefix(self) -> tuple[Turn, ...]:
        return tuple(self.trail.turns[: self.start.step]) if self.start else ()

    @property
    def earlier(self) -> tuple[bytes, ...]:
        return self.trail.marks_before(self.start.step) if self.start else ()


class _Queue:
    """One task's rollouts, merged from lazy sources."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, str, Assignment, Iterator[Assignment]]] = []

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add(self, source: Iterator[Assignment]) -> None:
        if head := next(source, None):
            round_ = head.spec.index if head.spec.state else -1
            heapq.heappush(self._heap, (head.trail.index, round_, head.spec.rollout_id, head, source))

    def pop(self) -> Assignment:
        *_, head, source = heapq.heappop(self._heap)
        self.add(source)
        return head


class RolloutQueue:
    def __init__(self, tasks: Iterable[TaskKey], seed: int) -> None:
        self._queues = {task: _Queue() for task in tasks}
        self._lots = {task: digest(seed, task) for task in self._queues}
        self._turns_taken: dict[TaskKey, int] = {}
        self._waiting: list[tuple[int, str, TaskKey]] = []
        self._retries: deque[Assignment] = deque()
        self._deferred: list[Assignment] = []
        self._alone: str | None = None
        """The id of a rollout beside which no other starts."""
        self._running: dict[str, Assignment] = {}
        self.halted = False
        """Once set, only the running rollouts finish."""

    @property
    def done(self) -> bool:
        if self._running or self.halted:
            return not self._running
        return not (self._retries or self._deferred or any(self._queues.values()))

    def unfinished_tasks(self) -> list[TaskKey]:
        return sorted((task for task, queue in self._queues.items() if queue), key=self._lots.__getitem__)

    def add(self, task: TaskKey, source: Iterator[Assignment]) -> None:
        was_empty = not self._queues[task]
        self._queues[task].add(source)
        if was_empty and task in self._turns_taken:
            self._line_up(task)

    def open(self, task: TaskKey) -> None:
        """The task's images are ready, so its rollouts can run."""
        self._turns_taken[task] = 0
        self._line_up(task)

    def abandon(self, task: TaskKey) -> Iterator[Assignment]:
        """Give up on what is queued of a task."""
        if self._turns_taken.pop(task, None) is not None:
            self._waiting = sorted(entry for entry in self._waiting if entry[2] != task)
        while self._queues[task]:
            yield self._queues[task].pop()

    def take(self, count: int) -> list[Assignment]:
        if self._alone in self._running:
            return []
        if self._deferred and not (self._running or self._retries or self._waiting):
            self._recall_deferred()
        taken: list[Assignment] = []
        while len(taken) < count and (self._retries or self._waiting) and not self.halted:
            taken.append(self._retries.popleft() if self._retries else self._next_in_turn())
        self._running |= {assignment.spec.rollout_id: assignment for assignment in taken}
        return taken

    def put_back(self, assignment: Assignment) -> None:
        """One that was taken, and not begun."""
        self._retries.append(self._running.pop(assignment.spec.rollout_id))

    def finish(self, rollout_id: str, retry: bool, cause: str | None = None) -> bool:
        """True if this attempt was the rollout's last, and so is the one to store."""
        assignment = self._running.pop(rollout_id)
        if not retry:
            return True
        disturbances = (*assignment.disturbances, cause) if cause in DISTURBANCES else assignment.disturbances
        again = replace(assignment, attempt=assignment.attempt + 1, disturbances=disturbances)
        is_worn_out = again.shortages >= MAX_SHORTAGES or len(disturbances) >= MAX_DISTURBANCES
        if is_worn_out or assignment.attempt - len(disturbances) >= MAX_ATTEMPTS:
            return True
        (self._deferred if again.shortages >= 2 else self._retries).append(again)
        return False

    def _recall_deferred(self) -> None:
        together = [each for each in self._deferred if each.shortages == 2]
        self._deferred = [each for each in self._deferred if each.shortages > 2]
        self._retries.extend(together or [self._deferred.pop(0)])
        self._alone = None if together else self._retries[0].spec.rollout_id

    def _next_in_turn(self) -> Assignment:
        *_, task = heapq.heappop(self._waiting)
        assignment = self._queues[task].pop()
        self._turns_taken[task] += 1
        self._line_up(task)
        return assignment

    def _line_up(self, task: TaskKey) -> None:
        if self._queues[task]:
            heapq.heappush(self._waiting, (self._turns_taken[task], self._lots[task], task))
