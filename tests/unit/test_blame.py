"""The rules that decide between the policy, the machine and unclear, and what the queue does about the machine."""

import pytest

from llenvs_ray.core.blame import (
    ResourceShare,
    for_memory_kill,
    for_missing_reward,
    for_shortage,
    for_unresponsive_container,
)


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
    assert for_unresponsive_container(status, stopped, control_answers=control_answers) == blame


@pytest.mark.parametrize(
    ("starved", "control_is_graded", "blame"),
    [(True, False, "policy"), (False, True, "policy"), (False, False, "unclear")],
)
def test_a_missing_reward_is_the_policys_only_with_evidence(starved, control_is_graded, blame):
    assert for_missing_reward(starved=starved, control_is_graded=control_is_graded) == blame


@pytest.mark.parametrize(
    ("share", "blame"),
    [
        pytest.param(ResourceShare(0, 0, 10, 1000), "machine", id="not measured"),
        pytest.param(ResourceShare(1, 900, 10, 1000), "machine", id="a bystander"),
        pytest.param(ResourceShare(540, 900, 10, 1000), "machine", id="would have fitted alone"),
        pytest.param(ResourceShare(880, 900, 10, 1000), "policy", id="took it all"),
        pytest.param(ResourceShare(880, 900, 5000, 1000), "policy", id="took all of a node below the allowance"),
        pytest.param(ResourceShare(20, 20, 10, 1000), "policy", id="over its allowance on a crowded node"),
        pytest.param(ResourceShare(8, 8, 10, 1000), "unclear", id="within its allowance on a crowded node"),
    ],
)
def test_a_shortage_is_blamed_on_the_container_that_took_too_much(share, blame):
    assert for_shortage(share) == for_memory_kill(share, at_own_limit=False) == blame


def test_a_kill_at_the_containers_own_limit_is_the_policys():
    assert for_memory_kill(ResourceShare(0, 0, 10, 1000), at_own_limit=True) == "policy"
