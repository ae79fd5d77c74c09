"""Which node a rollout runs on. Pure bookkeeping, like the line-up that feeds it.

A rollout waits for a node that holds its trajectory's layers. A node with room and nothing of its own takes a new
trajectory, and only then from another node's queue, which makes it a holder too.

A round of placing looks at each node once, and a rollout only at its trajectory's nodes and at those with a queue.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean

from llenvs_ray.core.allocation import Resources
from llenvs_ray.core.records import TaskKey
from llenvs_ray.scheduler.lineup import Assignment, RolloutQueue
from llenvs_ray.scheduler.sizing import SMALLEST, Requirements

_LEAST_LOOKAHEAD = 16
_ROUNDING = 1e-6


def share_of(max_containers: int, resources: Resources, all_cpus: float) -> int:
    return math.ceil(max_containers * resources.cpus / max(all_cpus, resources.cpus))


@dataclass(eq=False)
class _Node:
    id: str
    resources: Resources
    share: int = 0
    used: Requirements = field(default_factory=Requirements)
    queue: deque[Assignment] = field(default_factory=deque)


class Placement:
    def __init__(self, lineup: RolloutQueue, max_containers: int | None) -> None:
        self._lineup, self._max_containers = lineup, max_containers
        self._nodes: dict[str, _Node] = {}
        self._needs: dict[TaskKey, Requirements] = {}
        self._unclaimed: deque[Assignment] = deque()
        self._running: dict[str, tuple[_Node, Requirements]] = {}
        self._queueing: dict[_Node, None] = {}
        """The nodes whose queue is not empty."""
        self._waiting = self._containers = 0
        self._least_memory_mb = self._most_memory_mb = 0.0

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def nodes(self) -> int:
        return len(self._nodes)

    @property
    def slots(self) -> float:
        """About how many rollouts run at once."""
        if not (needs := self._needs.values()):
            return 0
        mean = Requirements(1, fmean(need.cpus for need in needs), fmean(need.memory_mb for need in needs))
        if self._max_containers:
            return max(self._max_containers / fmean(need.containers for need in needs), 1)
        return sum(mean.times_in(node.resources) for node in self._nodes.values())

    def open(self, task: TaskKey, need: Requirements) -> None:
        self._needs[task] = need
        self._lineup.open(task)

    def join(self, node_id: str, resources: Resources) -> None:
        self._nodes[node_id] = _Node(node_id, resources)
        self._share_out()

    def leave(self, node_id: str) -> None:
        self._queueing.pop(node := self._nodes.pop(node_id), None)
        self._give_back(node.queue)
        self._share_out()

    def release(self, rollout_id: str) -> None:
        node, need = self._running.pop(rollout_id)
        node.used = node.used.plus(need, -1)
        self._containers -= need.containers

    def place(self) -> dict[str, list[Assignment]]:
        """By node. No rollout is passed over for a smaller one, and one that is larger than its node runs alone."""
        placed, hungry = defaultdict(list), list(self._nodes.values())
        if self._lineup.halted:
            for queue in (self._unclaimed, *(node.queue for node in hungry)):
                self._give_back(queue)
            self._queueing.clear()
        while hungry := [node for node in hungry if self._fits(node, SMALLEST)]:
            round_, hungry = sorted(hungry, key=lambda node: node.used.cpus / node.resources.cpus), []
            for node in round_:
                if assignment := self._next_for(node):
                    placed[node.id].append(assignment)
                    hungry.append(node)
        return placed

    def _next_for(self, node: _Node) -> Assignment | None:
        lookahead = max(_LEAST_LOOKAHEAD, 2 * self.running)
        while not (node.queue or self._unclaimed) and self._waiting < lookahead and (taken := self._lineup.take(1)):
            self._route(taken[0], node)
        giver = node if node.queue else None if self._unclaimed else self._giver_to(node)
        queue = giver.queue if giver else self._unclaimed
        if not queue or not self._fits(node, need := self._needs[queue[0].spec.task]):
            return None
        assignment = queue.popleft()
        if giver and not queue:
            del self._queueing[giver]
        assignment.trail.nodes.add(node.id)
        self._running[assignment.spec.rollout_id] = node, need
        node.used = node.used.plus(need)
        self._waiting, self._containers = self._waiting - 1, self._containers + need.containers
        return assignment

    def _route(self, assignment: Assignment, asking: _Node) -> None:
        """To the shortest queue among its homes. That of the node which asks is empty."""
        holders, memory_mb = assignment.trail.nodes, self._memory_for(assignment)
        homes = [asking] if asking.id in holders else [self._nodes[n] for n in sorted(holders) if n in self._nodes]
        if not homes and memory_mb > self._least_memory_mb:
            homes = [node for node in self._nodes.values() if node.resources.memory_mb >= memory_mb]
        if homes:
            self._queueing[home := min(homes, key=lambda node: len(node.queue))] = None
            home.queue.append(assignment)
        else:
            self._unclaimed.append(assignment)
        self._waiting += 1

    def _giver_to(self, thief: _Node) -> _Node | None:
        """The one with the longest queue, but not one that can start its only waiting rollout now."""
        for node in sorted(self._queueing, key=lambda node: -len(node.queue)):
            is_busy = len(node.queue) > 1 or not self._fits(node, self._needs[node.queue[0].spec.task])
            if is_busy and thief.resources.memory_mb >= self._memory_for(node.queue[0]):
                return node
        return None

    def _memory_for(self, assignment: Assignment) -> float:
        """What its node must have. Any will do where none has enough."""
        memory_mb = self._needs[assignment.spec.task].memory_mb
        return memory_mb if memory_mb <= self._most_memory_mb else 0

    def _fits(self, node: _Node, need: Requirements) -> bool:
        used, resources = node.used, node.resources
        if most := self._max_containers:
            overall = not self._containers or self._containers + need.containers <= most
            return overall and (not used.containers or used.containers + need.containers <= node.share)
        return not used.containers or (
            used.cpus + need.cpus <= resources.cpus + _ROUNDING
            and used.memory_mb + need.memory_mb <= resources.memory_mb + _ROUNDING
        )

    def _share_out(self) -> None:
        all_resources = [node.resources for node in self._nodes.values()]
        memories, all_cpus = (
            [resources.memory_mb for resources in all_resources],
            sum(resources.cpus for resources in all_resources),
        )
        self._least_memory_mb, self._most_memory_mb = min(memories, default=0), max(memories, default=0)
        for node in self._nodes.values() if self._max_containers else ():
            node.share = share_of(self._max_containers or 0, node.resources, all_cpus)

    def _give_back(self, queue: deque[Assignment]) -> None:
        while queue:
            self._lineup.put_back(queue.popleft())
            self._waiting -= 1
