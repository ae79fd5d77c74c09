"""Which node a rollout goes to, with imagined nodes."""

import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from llenvs_ray.core.allocation import Resources, own_resources
from llenvs_ray.core.records import TaskKey
from llenvs_ray.core.rollouts import RolloutSpec
from llenvs_ray.scheduler.placement import Placement
from llenvs_ray.scheduler.queue import Assignment, RolloutQueue, Trail
from llenvs_ray.scheduler.sizing import Requirements

PLAIN = Requirements(1, 0.5, 640)


def lined_up(needs, count, max_containers=None, per_trail=1):
    lineup = RolloutQueue(tasks := [TaskKey(name, "") for name in needs], seed=0)
    placement = Placement(lineup, max_containers)
    for task in tasks:
        trails = [Trail(number) for number in range(count // per_trail)]
        spec = [RolloutSpec(f"{task.name}{n}", task, "", n) for n in range(count)]
        lineup.add(task, iter([Assignment(each, trails[each.index // per_trail]) for each in spec]))
        placement.open(task, needs[task.name])
    return lineup, placement


def started(placement):
    return [(node, assignment) for node, taken in placement.place().items() for assignment in taken]


def end(lineup, placement, assignment, retry=False):
    placement.release(assignment.spec.rollout_id)
    return lineup.finish(assignment.spec.rollout_id, retry)


def test_slots_follow_the_cpus_and_memory_of_each_node_and_the_needs_of_each_task():
    for need, expected in [
        (PLAIN, (8, 3, 32)),
        (Requirements(1, 2, 640), (2, 2, 8)),
        (Requirements(1, 0.5, 8000), (2, 0, 8)),
    ]:
        _, placement = lined_up({"t": need}, 100)
        for name, resources in {
            "small": Resources(4, 16_000),
            "tight": Resources(4, 2000),
            "large": Resources(16, 64_000),
        }.items():
            placement.join(name, resources)
        counts = Counter(node for node, _ in started(placement))
        assert (counts["small"], counts["tight"], counts["large"]) == expected


def test_sidecars_count_against_the_limit_and_a_larger_task_runs_alone():
    lineup, placement = lined_up(
        {"pair": Requirements(2, 0.5, 1), "huge": Requirements(9, 0.5, 1)}, 3, max_containers=5
    )
    placement.join("a", Resources(1, 1000))
    rounds = []
    while taken := started(placement):
        rounds.append([assignment.spec.task.name for _, assignment in taken])
        assert all(end(lineup, placement, assignment) for _, assignment in taken)
    assert sorted(rounds) == [["huge"]] * 3 + [["pair"]] * 3


def test_rollouts_go_where_their_trajectory_is_and_no_slot_stays_empty():
    lineup, placement = lined_up({f"t{n}": PLAIN for n in range(40)}, 40, per_trail=40)
    for name in "abcd":
        placement.join(name, Resources(2, 8000))
    running, rng, holders, left = [], random.Random(0), set(), 1600
    while not lineup.done:
        running += started(placement)
        assert len(running) == min(16, left)
        holders |= {(node, assignment.spec.task) for node, assignment in running}
        left -= end(lineup, placement, running.pop(rng.randrange(len(running)))[1])
    assert len(holders) < 40 * 1.6  # By chance, each would reach all 4 nodes.


def test_a_thousand_nodes_are_kept_full_and_only_the_large_ones_take_a_large_task():
    lineup, placement = lined_up({"plain": PLAIN, "large": Requirements(1, 0.5, 3000)}, 4000, per_trail=20)
    for number in range(1000):
        placement.join(f"large{number}" if number % 2 else f"small{number}", Resources(1, 8000 if number % 2 else 2000))
    ended = Counter()
    while running := started(placement):
        assert ended or len(running) == 2000
        assert all(node.startswith("large") for node, each in running if each.spec.task.name == "large")
        ended.update(each.spec.task.name for _, each in running if end(lineup, placement, each))
    assert lineup.done and ended == {"plain": 4000, "large": 4000}


@given(st.randoms(use_true_random=False), st.sampled_from([None, 1, 5]))
def test_each_rollout_ends_once_as_nodes_come_and_go(rng, most):
    lineup, placement = lined_up({"a": PLAIN, "b": Requirements(1, 1, 3000)}, 12, most, per_trail=4)
    nodes, running, ended = [], [], []
    for move in range(1000):
        if not nodes or (move < 60 and rng.random() < 0.1):
            nodes.append(f"n{move}")
            placement.join(nodes[-1], Resources(rng.choice([1, 4]), rng.choice([1000, 8000])))
        running += started(placement)
        assert len(running) <= (most or 100) and (running or lineup.done)
        if lineup.done:
            break
        gone = nodes.pop(rng.randrange(len(nodes))) if move < 60 and rng.random() < 0.1 else None
        if gone:
            placement.leave(gone)
        for entry in [entry for entry in running if entry[0] == gone] if gone else [rng.choice(running)]:
            running.remove(entry)
            ended += [entry[1].spec.rollout_id] * end(lineup, placement, entry[1], retry=bool(gone))
    assert len(ended) == len(set(ended)) == 24


def test_a_halted_line_up_is_done_when_its_running_rollouts_are():
    lineup, placement = lined_up({"t": Requirements(1, 0.75, 1)}, 5)
    placement.join("a", Resources(2, 1000))
    running, lineup.halted = started(placement), True
    for _, assignment in running:
        end(lineup, placement, assignment)
    assert started(placement) == [] and lineup.done


def test_the_allocation_counts_and_not_the_machine(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "300")
    assert own_resources() == Resources(2, 600)
