"""Which rollout runs next. Pure bookkeeping: no Ray, no containers, no files.

Tasks take turns. Within a task, trajectories go in order, and a trajectory's states take turns in a shuffled order.
So whenever a run stops, it has covered all tasks and all steps about equally.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from llenvs_ray.core.config import Job
from llenvs_ray.core.ids import digest
from llenvs_ray.core.records import Planned, SavedState, TaskKey, Turn

MAX_ATTEMPTS = 3


@dataclass
class Trail:
    """A trajectory as far as it is saved. Only queued and running rollouts hold it, so it is freed with the last."""

    index: int
    turns: list[Turn] = field(default_factory=list)
    last: SavedState | None = None


@dataclass(frozen=True)
class Assignment:
    planned: Planned
    trail: Trail
    attempt: int = 1

    @property
    def start(self) -> SavedState | None:
        return self.planned.state or self.trail.last

    @property
    def prefix(self) -> tuple[Turn, ...]:
        return tuple(self.trail.turns[: self.start.step]) if self.start else ()


class _Queue:
    """One task's rollouts, merged from lazy sources."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, str, Assignment, Iterator[Assignment]]] = []

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add(self, source: Iterator[Assignment]) -> None:
        if head := next(source, None):
            round_ = head.planned.index if head.planned.state else -1
            heapq.heappush(self._heap, (head.trail.index, round_, head.planned.rollout_id, head, source))

    def pop(self) -> Assignment:
        *_, head, source = heapq.heappop(self._heap)
        self.add(source)
        return head


class Plan:
    def __init__(
        self,
        job: Job,
        tasks: Iterable[TaskKey],
        states: Iterable[SavedState] = (),
        finished: Collection[str] = (),
        load_prefixes: Callable[[Collection[str]], Mapping[str, list[Turn]]] = lambda _: {},
    ) -> None:
        """`states` and `finished` are what earlier runs stored."""
        self._job, self._finished = job, finished
        self._policy_id, self._branch_policy_id = job.policy.policy_id, job.branch_policy.policy_id
        self._queues = {task: _Queue() for task in tasks}
        self._turns_taken: dict[TaskKey, int] = {}
        self._waiting: list[tuple[int, str, TaskKey]] = []
        self._retries: deque[Assignment] = deque()
        self._running: dict[str, Assignment] = {}
        self.total = len(self._queues) * job.collect.trajectories_per_task
        """The rollouts known so far. It grows as states are saved."""
        self._resume(states, load_prefixes)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def done(self) -> bool:
        return not (self._running or self._retries or any(self._queues.values()))

    def unfinished_tasks(self) -> list[TaskKey]:
        return sorted((task for task, queue in self._queues.items() if queue), key=self._shuffled)

    def open(self, task: TaskKey) -> None:
        """The task's image is ready, so its rollouts can run."""
        self._turns_taken[task] = 0
        self._line_up(task)

    def abandon(self, task: TaskKey) -> list[Planned]:
        """Give up on a task that was never opened. Returns its collections that have not begun."""
        queue, fresh = self._queues[task], []
        while queue:
            if (assignment := queue.pop()).start is None:
                fresh.append(assignment.planned)
        return fresh

    def take(self, count: int) -> list[Assignment]:
        taken: list[Assignment] = []
        while len(taken) < count and (self._retries or self._waiting):
            taken.append(self._retries.popleft() if self._retries else self._next_in_turn())
        self._running |= {assignment.planned.rollout_id: assignment for assignment in taken}
        return taken

    def saved(self, state: SavedState, turn: Turn | None) -> None:
        trail, queue = self._running[state.rollout_id].trail, self._queues[state.task]
        trail.turns += [turn] if turn else []
        trail.last = state
        was_empty = not queue
        self._add_branches(state, trail)
        if was_empty:
            self._line_up(state.task)

    def finish(self, rollout_id: str, retry: bool) -> bool:
        """True if this attempt was the rollout's last, and so is the one to store."""
        assignment = self._running.pop(rollout_id)
        if retry and assignment.attempt < MAX_ATTEMPTS:
            self._retries.append(replace(assignment, attempt=assignment.attempt + 1))
            return False
        return True

    def _next_in_turn(self) -> Assignment:
        *_, task = heapq.heappop(self._waiting)
        assignment = self._queues[task].pop()
        self._turns_taken[task] += 1
        self._line_up(task)
        return assignment

    def _line_up(self, task: TaskKey) -> None:
        if self._queues[task]:
            heapq.heappush(self._waiting, (self._turns_taken[task], self._shuffled(task), task))

    def _shuffled(self, task: TaskKey) -> str:
        return digest(self._job.seed, task)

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
        self._queues[state.task].add(Assignment(planned, trail) for planned in self._branches(state))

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
        for task, queue in self._queues.items():
            for index in range(count if task in begun_tasks else 0):
                planned = self._collection(task, index)
                if saved := begun.get(planned.rollout_id):
                    trail = Trail(index, prefixes.get(planned.rollout_id, []), saved[-1])
                    for state in saved:
                        self._add_branches(state, trail)
                    if planned.rollout_id not in self._finished:
                        queue.add(iter([Assignment(planned, trail)]))
            queue.add(self._fresh(task, begun))

    def _fresh(self, task: TaskKey, begun: Collection[str]) -> Iterator[Assignment]:
        for index in range(self._job.collect.trajectories_per_task):
            planned = self._collection(task, index)
            if planned.rollout_id not in self._finished and planned.rollout_id not in begun:
                yield Assignment(planned, Trail(index))
