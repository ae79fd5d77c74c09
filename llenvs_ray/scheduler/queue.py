"""Decides which request runs next, and whether a failed one runs again. Pure logic: no Ray, containers or files.

Each task of each batch has a lane, and the lanes take turns, so that a run which stops early has covered all its tasks
about equally. Within a lane, requests go by priority. Retries come before all else.

A request that has met two shortages on its node waits until the rest of its batch has run, so that whichever keeps
causing them is gone. After a third, it runs alone. Episodes that a caller steps neither wait nor are waited for,
because the caller may itself be waiting.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from llenvs_ray.core.errors import DISTURBANCES, SHORTAGES
from llenvs_ray.core.states import SavedState
from llenvs_ray.env.request import Request

MAX_ATTEMPTS = 3
MAX_SHORTAGES, MAX_DISTURBANCES = 5, 10
"""An attempt that the node disturbed does not count towards `MAX_ATTEMPTS`. These limits bound such attempts."""
MAX_DEFERRED_TURNS = 100
_sequence = itertools.count()


@dataclass(eq=False)
class Lane:
    """The requests of one task in one batch. They are drawn lazily, so a million need not be in memory."""

    owner: Any
    """The batch."""
    tie_breaker: tuple[int, str]
    """Orders the lanes that have had equally many turns."""
    first_round: int = 0
    """The queue's round when the batch was opened. A new batch starts there, and does not catch up with older ones."""
    turns_taken: int = 0
    n_open: int = 0
    """How many of the requests that have left it have not had their last attempt."""
    is_cancelled: bool = False
    _heads: list[tuple[tuple[int, int, str], int, Request[Any], Iterator[Request[Any]]]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self._heads)

    def add(self, requests: Iterator[Request[Any]]) -> None:
        """Merge in a stream of requests that is in order of priority."""
        if head := next(requests, None):
            heapq.heappush(self._heads, (head.priority, next(_sequence), head, requests))

    def pop(self) -> Request[Any]:
        *_, head, rest = heapq.heappop(self._heads)
        self.add(rest)
        return head


@dataclass(eq=False)
class Ticket:
    """A request that has left its lane, with the history of its attempts."""

    number: int
    lane: Lane
    request: Request[Any]
    last_state: SavedState | None
    """The newest state that the present attempt has saved, or else the one at which it started."""
    attempt: int = 1
    disturbances: tuple[str, ...] = ()
    """The error codes of the earlier attempts that the node disturbed."""

    @property
    def shortages(self) -> int:
        return sum(code in SHORTAGES for code in self.disturbances)


class RolloutQueue:
    def __init__(self) -> None:
        self._lanes: list[tuple[int, tuple[int, str], int, Lane]] = []
        """A heap of the lanes that have requests."""
        self._retries: deque[Ticket] = deque()
        self._deferred: list[Ticket] = []
        self._alone: Ticket | None = None
        self._turns_since_deferral = 0
        self.round = 0
        """The round in which the last turn was taken. In a round, each lane has one turn."""
        self.taken: dict[int, Ticket] = {}
        """The tickets that are running, or waiting for room on a node."""

    def add(self, lane: Lane, requests: Iterator[Request[Any]]) -> None:
        was_empty = not lane
        lane.add(requests)
        if was_empty:
            self._enqueue(lane)

    def withdraw(self, lane: Lane) -> Iterator[Request[Any]]:
        """Take the lane out of the queue, and yield its requests, of which none has begun."""
        if lane:
            self._lanes = sorted(entry for entry in self._lanes if entry[-1] is not lane)
        return (lane.pop() for _ in iter(lane.__bool__, False))

    def discard(self, is_doomed: Callable[[Lane], bool]) -> list[Ticket]:
        """Drop such lanes, and return their tickets that were waiting for a further attempt."""
        self._lanes = sorted(entry for entry in self._lanes if not is_doomed(entry[-1]))
        dropped = [ticket for ticket in (*self._retries, *self._deferred) if is_doomed(ticket.lane)]
        self._retries = deque(ticket for ticket in self._retries if not is_doomed(ticket.lane))
        self._deferred = [ticket for ticket in self._deferred if not is_doomed(ticket.lane)]
        return dropped

    def take(self) -> Ticket | None:
        if self._alone and self._alone.number in self.taken:
            return None
        if self._deferred and not self._retries and self._is_recall_due():
            if not all(ticket.request.waits_for_caller for ticket in self.taken.values()):
                return None
            self._recall_deferred()
        if not (self._retries or self._lanes):
            return None
        ticket = self._retries.popleft() if self._retries else self._next_in_turn()
        self.taken[ticket.number] = ticket
        return ticket

    def put_back(self, ticket: Ticket) -> None:
        """Return a ticket that was taken and has not begun."""
        self._retries.append(self.taken.pop(ticket.number))

    def finish(self, ticket: Ticket, *, retry: bool = False, error: str | None = None) -> bool:
        """End the ticket's attempt. Returns False if it is queued for another, and True if this one was its last."""
        del self.taken[ticket.number]
        is_last = not (retry and self._queue_again(ticket, error))
        ticket.lane.n_open -= is_last
        return is_last

    def _queue_again(self, ticket: Ticket, error: str | None) -> bool:
        ticket.disturbances += (error,) if error in DISTURBANCES else ()
        is_worn_out = ticket.shortages >= MAX_SHORTAGES or len(ticket.disturbances) >= MAX_DISTURBANCES
        if is_worn_out or ticket.attempt - len(ticket.disturbances) >= MAX_ATTEMPTS:
            return False
        ticket.attempt += 1
        is_deferred = ticket.shortages >= 2 and not ticket.request.waits_for_caller
        (self._deferred if is_deferred else self._retries).append(ticket)
        return True

    def _is_recall_due(self) -> bool:
        """The requests of other batches may never run out, so deferred ones wait for only so many of those."""
        if not self._lanes:
            return True
        owner = self._deferred[0].lane.owner
        return self._turns_since_deferral >= MAX_DEFERRED_TURNS and all(e[-1].owner is not owner for e in self._lanes)

    def _recall_deferred(self) -> None:
        self._turns_since_deferral = 0
        together = [ticket for ticket in self._deferred if ticket.shortages == 2]
        self._deferred = [ticket for ticket in self._deferred if ticket.shortages > 2]
        self._retries.extend(together or [self._deferred.pop(0)])
        self._alone = None if together else self._retries[0]

    def _next_in_turn(self) -> Ticket:
        self.round, *_, lane = heapq.heappop(self._lanes)
        self._turns_since_deferral += bool(self._deferred)
        request = lane.pop()
        lane.turns_taken, lane.n_open = lane.turns_taken + 1, lane.n_open + 1
        self._enqueue(lane)
        return Ticket(next(_sequence), lane, request, request.start)

    def _enqueue(self, lane: Lane) -> None:
        if lane:
            heapq.heappush(self._lanes, (lane.first_round + lane.turns_taken, lane.tie_breaker, next(_sequence), lane))
