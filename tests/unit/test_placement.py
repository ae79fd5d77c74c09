"""Which node a request goes to, with simulated nodes."""

import random
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from llenvs_ray.core.allocation import Resources, allocated_resources
from llenvs_ray.core.states import NO_CHECKPOINT, SavedState, StateKey
from llenvs_ray.scheduler.placement import Placement
from llenvs_ray.scheduler.queue import Lane, RolloutQueue
from llenvs_ray.scheduler.sizing import Requirements, worker_count

PLAIN = Requirements(1, 0.5, 640)


@dataclass
class Request:
    task: str
    start: SavedState | None
    on_own_node: bool = False
    priority = (0, 0, "")

    @property
    def prepared(self):
        return SimpleNamespace(image=SimpleNamespace(id=self.task))


def queued(requirements, count, max_containers=None, per_trajectory=1, pinned=()):
    """Queue `count` requests of each task, of which `per_trajectory` start from the same trajectory."""
    queue = RolloutQueue()
    for task in requirements:
        keys = [StateKey("", None, f"{task}-{number // per_trajectory}", 0) for number in range(count)]
        requests = [Request(task, SavedState(key, None, None, NO_CHECKPOINT), task in pinned) for key in keys]
        queue.add(Lane(None, (0, task)), iter(requests))
    return queue, Placement(queue, lambda ticket: requirements[ticket.request.task], max_containers)


def started(placement):
    return [(node, ticket) for node, tickets in placement.place().items() for ticket in tickets]


def end(queue, placement, ticket, retry=False):
    placement.release(ticket)
    return queue.finish(ticket, retry=retry)


def test_slots_follow_the_cpus_and_memory_of_each_node_and_the_needs_of_each_task():
    nodes = {"small": Resources(4, 16_000), "tight": Resources(4, 2000), "large": Resources(16, 64_000)}
    for requirements, expected in [
        (PLAIN, (8, 3, 32)),
        (Requirements(1, 2, 640), (2, 2, 8)),
        (Requirements(1, 0.5, 8000), (2, 0, 8)),
    ]:
        _, placement = queued({"t": requirements}, 100)
        for name, resources in nodes.items():
            placement.join(name, resources)
        counts = Counter(node for node, _ in started(placement))
        assert (counts["small"], counts["tight"], counts["large"]) == expected


def test_sidecars_count_against_the_limit_and_a_larger_task_runs_alone():
    queue, placement = queued({"pair": Requirements(2, 0.5, 1), "huge": Requirements(9, 0.5, 1)}, 3, max_containers=5)
    placement.join("a", Resources(1, 1000))
    rounds = []
    while running := started(placement):
        rounds.append([ticket.request.task for _, ticket in running])
        assert all(end(queue, placement, ticket) for _, ticket in running)
    assert sorted(rounds) == [["huge"]] * 3 + [["pair"]] * 3


def test_rollouts_go_where_their_trajectory_is_and_no_slot_stays_empty():
    queue, placement = queued({f"t{n}": PLAIN for n in range(40)}, 40, per_trajectory=40)
    for name in "abcd":
        placement.join(name, Resources(2, 8000))
    running, rng, holders, left = [], random.Random(0), set(), 1600
    while left:
        running += started(placement)
        assert len(running) == min(16, left)
        holders |= {(node, ticket.request.task) for node, ticket in running}
        left -= end(queue, placement, running.pop(rng.randrange(len(running)))[1])
    assert len(holders) < 40 * 1.6  # By chance, each would reach all 4 nodes.


def test_a_request_that_needs_the_own_nodes_files_runs_only_there():
    queue, placement = queued({"pinned": PLAIN, "free": PLAIN}, 20, pinned=["pinned"])
    placement.join("other", Resources(4, 8000))
    placement.join("own", Resources(1, 8000), is_own=True)
    ended = Counter()
    while running := started(placement):
        ended.update((node, ticket.request.task) for node, ticket in running if end(queue, placement, ticket))
    assert ended["own", "pinned"] == 20 and ended["other", "free"] > 10 and ended.total() == 40


def test_a_thousand_nodes_are_kept_full_and_only_the_large_ones_take_a_large_task():
    queue, placement = queued({"plain": PLAIN, "large": Requirements(1, 0.5, 3000)}, 4000, per_trajectory=20)
    for number in range(1000):
        placement.join(f"large{number}" if number % 2 else f"small{number}", Resources(1, 8000 if number % 2 else 2000))
    ended = Counter()
    while running := started(placement):
        assert ended or len(running) == 2000
        assert all(node.startswith("large") for node, ticket in running if ticket.request.task == "large")
        ended.update(ticket.request.task for _, ticket in running if end(queue, placement, ticket))
    assert ended == {"plain": 4000, "large": 4000}


@given(st.randoms(use_true_random=False), st.sampled_from([None, 1, 5]))
def test_each_rollout_ends_once_as_nodes_come_and_go(rng, most):
    queue, placement = queued({"a": PLAIN, "b": Requirements(1, 1, 3000)}, 12, most, per_trajectory=4)
    nodes, running, ended = [], [], []
    for move in range(1000):
        if not nodes or (move < 60 and rng.random() < 0.1):
            nodes.append(f"n{move}")
            placement.join(nodes[-1], Resources(rng.choice([1, 4]), rng.choice([1000, 8000])))
        running += started(placement)
        assert len(running) <= (most or 100)
        if not running:
            break
        gone = nodes.pop(rng.randrange(len(nodes))) if move < 60 and rng.random() < 0.1 else None
        if gone:
            placement.leave(gone)
        for entry in [entry for entry in running if entry[0] == gone] if gone else [rng.choice(running)]:
            running.remove(entry)
            ended += [entry[1].number] * end(queue, placement, entry[1], retry=bool(gone))
    assert len(ended) == len(set(ended)) == 24


def test_a_node_gets_a_worker_for_every_16_slots_unless_the_model_allows_fewer():
    small, large = Resources(2, 10**6), Resources(62, 10**6)
    assert [worker_count(node, [small, large], None, None) for node in (small, large)] == [1, 8]
    assert [worker_count(large, [small, large], 320, limit) for limit in (None, 6, 1)] == [20, 3, 1]


def test_the_allocation_counts_and_not_the_machine(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "300")
    assert allocated_resources() == Resources(2, 600)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: [0])
    assert allocated_resources() == Resources(1, 600)


def test_new_trajectories_stay_on_the_node_that_has_their_image():
    queue, images = RolloutQueue(), [f"image-{number}" for number in range(12)]
    for image in images:
        queue.add(Lane(None, (0, image)), iter([Request(image, None) for _ in range(50)]))
    placement, running, used, rng = Placement(queue, lambda _: PLAIN, None), [], Counter(), random.Random(0)
    for node in "abc":
        placement.join(node, Resources(2, 16_000))
    while running := running + started(placement):
        node, ticket = running.pop(rng.randrange(len(running)))
        used[ticket.request.task, node] += 1
        end(queue, placement, ticket)
    # Spread evenly, a third of the rollouts would be on their image's main node.
    assert sum(max(used[image, node] for node in "abc") for image in images) > 0.6 * used.total()
