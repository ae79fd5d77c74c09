"""The rules that decide between the policy, the machine and unclear, and what the queue does about the machine."""

import pytest

from llenvs_ray.core.blame import Share, for_memory_kill, for_missing_reward, for_shortage, for_silence
from llenvs_ray.core.records import TaskKey
from llenvs_ray.core.rollouts import RolloutSpec
from llenvs_ray.scheduler.queue import MAX_ATTEMPTS, MAX_DISTURBANCES, MAX_SHORTAGES, Assignment, RolloutQueue, Trail


@pytest.mark.parametrize(
    ("status", "stopped", "control_answers", "blame"),
    [
        ("lost", None, True, "machine"),
        ("running", "container", True, "machine"),
        ("broken", "container", False, "machine"),
        ("exited", None, False, "policy"),
        ("broken", None, False, "policy"),
        ("running", "channel", False, "policy"),
        ("running", "crowded_out", False, "policy"),
        ("running", None, True, "policy"),
        ("running", None, False, "unclear"),
    ],
)
def test_silence_is_blamed_by_the_containers_status(status, stopped, control_answers, blame):
    assert for_silence(status, stopped, control_answers=control_answers) == blame


@pytest.mark.parametrize(
    ("starved", "control_is_graded", "blame"),
    [(True, False, "policy"), (False, True, "policy"), (False, False, "unclear")],
)
def test_a_missing_reward_is_the_policys_only_with_evidence(starved, control_is_graded, blame):
    assert for_missing_reward(starved=starved, control_is_graded=control_is_graded) == blame


@pytest.mark.parametrize(
    ("share", "blame"),
    [
        pytest.param(Share(0, 0, 10, 1000), "machine", id="not measured"),
        pytest.param(Share(1, 900, 10, 1000), "machine", id="a bystander"),
        pytest.param(Share(540, 900, 10, 1000), "machine", id="would have fitted alone"),
        pytest.param(Share(880, 900, 10, 1000), "policy", id="took it all"),
        pytest.param(Share(880, 900, 5000, 1000), "policy", id="took all of a node below the allowance"),
        pytest.param(Share(20, 20, 10, 1000), "policy", id="over its allowance on a crowded node"),
        pytest.param(Share(8, 8, 10, 1000), "unclear", id="within its allowance on a crowded node"),
    ],
)
def test_a_shortage_is_blamed_on_the_container_that_took_too_much(share, blame):
    assert for_shortage(share) == for_memory_kill(share, at_own_limit=False) == blame


def test_a_kill_at_the_containers_own_limit_is_the_policys():
    assert for_memory_kill(Share(0, 0, 10, 1000), at_own_limit=True) == "policy"


def lined_up(count):
    lineup = RolloutQueue([task := TaskKey("t", "")], seed=0)
    lineup.add(task, iter([Assignment(RolloutSpec(f"r{n}", task, "", n), Trail(n)) for n in range(count)]))
    lineup.open(task)
    return lineup


def ids(assignments):
    return [each.spec.rollout_id for each in assignments]


@pytest.mark.parametrize(
    ("causes", "plays"),
    [
        (["actor_lost"] * 20, MAX_ATTEMPTS),
        (["disk_full", "out_of_memory"] * 10, MAX_SHORTAGES),
        (["suspended"] * 20, MAX_DISTURBANCES),
        (["suspended", "disk_full", "suspended", *["actor_lost"] * 20], 3 + MAX_ATTEMPTS),
    ],
)
def test_a_disturbed_play_uses_up_no_attempt_and_is_bounded_too(causes, plays):
    lineup = lined_up(1)
    for cause in causes:
        (assignment,) = lineup.take(1)
        if lineup.finish("r0", True, cause):
            break
    assert assignment.attempt == plays and lineup.done


def test_a_bystander_of_repeated_shortages_waits_for_the_offenders_and_then_runs_alone():
    lineup = lined_up(4)
    for _ in range(2):
        assert ids(lineup.take(2)) == ["r0", "r1"]
        assert not lineup.finish("r0", True, "disk_full") and not lineup.finish("r1", True, "disk_full")
    assert ids(lineup.take(9)) == ["r2", "r3"]
    assert lineup.finish("r2", False) and lineup.take(9) == []
    assert lineup.finish("r3", False) and not lineup.done
    assert ids(lineup.take(9)) == ["r0", "r1"]
    assert not lineup.finish("r0", True, "disk_full") and not lineup.finish("r1", True, "disk_full")
    for rollout_id in ("r0", "r1"):
        assert ids(lineup.take(9)) == [rollout_id] and lineup.take(9) == []
        assert lineup.finish(rollout_id, False)
    assert lineup.done
