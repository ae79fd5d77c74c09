"""How often, and when, the queue lets a failed request run again."""

import itertools

import pytest
from support.fakes import NamedRequest

from llenvs_ray.scheduler.queue import (
    MAX_ATTEMPTS,
    MAX_DEFERRED_TURNS,
    MAX_DISTURBANCES,
    MAX_SHORTAGES,
    Lane,
    RolloutQueue,
)


def queue_of(count):
    queue = RolloutQueue()
    queue.add(Lane(None, (0, "")), (NamedRequest(prepared=None, name=n, priority=(n, 0, "")) for n in range(count)))
    return queue


def take(queue, most=9):
    return {ticket.request.name: ticket for ticket in filter(None, (queue.take() for _ in range(most)))}


@pytest.mark.parametrize(
    ("errors", "attempts"),
    [
        (["actor_lost"] * 20, MAX_ATTEMPTS),
        (["disk_full", "out_of_memory"] * 10, MAX_SHORTAGES),
        (["suspended"] * 20, MAX_DISTURBANCES),
        (["suspended", "disk_full", "suspended", *["actor_lost"] * 20], 3 + MAX_ATTEMPTS),
    ],
)
def test_a_disturbed_attempt_does_not_count_and_is_bounded_too(errors, attempts):
    queue = queue_of(1)
    for error in errors:
        if queue.finish(ticket := queue.take(), retry=True, error=error):
            break
    assert ticket.attempt == attempts and not take(queue)


def test_a_bystander_of_repeated_shortages_waits_for_the_offenders_and_then_runs_alone():
    queue = queue_of(4)

    def both_meet_a_shortage():
        tickets = take(queue, 2)
        assert list(tickets) == [0, 1]
        assert [queue.finish(ticket, retry=True, error="disk_full") for ticket in tickets.values()] == [False, False]

    both_meet_a_shortage()
    both_meet_a_shortage()
    others = take(queue)
    assert list(others) == [2, 3] and queue.finish(others[2]) and not take(queue) and queue.finish(others[3])
    both_meet_a_shortage()
    for name in (0, 1):
        alone = take(queue)
        assert list(alone) == [name] and queue.finish(alone[name])
    assert not take(queue)


def test_a_deferred_request_does_not_wait_for_ever_behind_another_batch():
    queue = queue_of(1)
    for _ in range(2):
        queue.finish(deferred := queue.take(), retry=True, error="disk_full")
    queue.add(Lane("other", (1, "")), itertools.repeat(NamedRequest(prepared=None, name="other")))
    for _ in range(MAX_DEFERRED_TURNS - 1):
        queue.finish(queue.take())
    last = queue.take()
    assert queue.take() is None and queue.finish(last) and queue.take() is deferred


def test_episodes_that_a_caller_steps_are_neither_deferred_nor_waited_for():
    class Episode(NamedRequest):
        waits_for_caller = True

    (queue := queue_of(1)).add(Lane("caller", (1, "")), iter([Episode(prepared=None, name="episode")]))
    for _ in range(2):
        for ticket in take(queue).values():
            queue.finish(ticket, retry=True, error="disk_full")
    assert list(take(queue)) == ["episode", 0]
