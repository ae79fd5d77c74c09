"""Values, advantages, their intervals, and what counts as a finding."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.simulation import SimulatedJob, coin, make_job, with_findings

from llenvs_ray.core.records import TaskKey, Turn
from llenvs_ray.core.rollouts import Rollout, RolloutSpec
from llenvs_ray.core.states import Restore, StateKey
from llenvs_ray.dataset.derived import DerivedTables
from llenvs_ray.dataset.tables import rollout_row
from llenvs_ray.sampling.branch_sampler import BranchSampler
from llenvs_ray.sampling.estimates import ends_of
from llenvs_ray.sampling.intervals import Mean, difference, exceeds

fractions = st.floats(0, 1)
STATES = [StateKey(f"s{step}", TaskKey("t", ""), "r", step) for step in range(3)]


def interval(total, count, width=None):
    return Mean(total, count, width).lower(), Mean(total, count, width).upper()


def store(sampler, state, index, reward, faithful=True, steps=1, arm=None):
    spec = RolloutSpec(f"{state.step}{arm}{index}" if state else "r", STATES[0].task, "p", index, state, arm)
    outcome = {"error": reward, "error_message": "It failed."} if isinstance(reward, str) else {"reward": reward}
    played = {"first_step": spec.first_step, "turns": (Turn(arm or "", "", 0),) * steps}
    sampler.add_rollout(
        rollout_row(Rollout(spec, "submitted", 1, restore=Restore("replay", faithful), **played | outcome))
    )


def sampler_of(saved, **branch):
    sampler = BranchSampler(make_job(**branch))
    for state in saved:
        sampler.add_state(state)
    return sampler


def table(sampler, name):
    return DerivedTables().update(sampler.changed_estimates())[name].to_pylist()


def row_after(*outcomes, **branch):
    sampler = sampler_of(STATES[:1], **branch)
    for outcome in outcomes:
        store(sampler, STATES[0], *outcome)
    (row,) = table(sampler, "values")
    return row


def binomial(count, p):
    return [math.comb(count, k) * p**k * (1 - p) ** (count - k) for k in range(count + 1)]


@given(st.integers(1, 40), fractions, fractions, fractions)
def test_the_exact_coverage_is_95_percent_for_any_two_rewards(count, one, other, p):
    for low, high in ((0, 1), (one, other)):
        mean, missed = low + p * (high - low), 0
        for k in range(count + 1):
            lower, upper = interval(k * high + (count - k) * low, count)
            if not lower - 1e-12 <= mean <= upper + 1e-12:
                missed += math.comb(count, k) * p**k * (1 - p) ** (count - k)
        assert missed <= 0.05


def test_the_interval_is_little_wider_than_clopper_pearson():
    assert interval(8, 8) == pytest.approx((0.025 ** (1 / 8), 1))
    assert interval(0, 1) == pytest.approx((0, 0.975))
    for count, clopper_pearson_low in ((8, 0.1570), (100, 0.3983), (10_000, 0.4902)):
        low, high = interval(count / 2, count)
        assert low + high == pytest.approx(1) and 1 <= (0.5 - low) / (0.5 - clopper_pearson_low) < 1.2


def test_a_value_stops_at_the_first_unfinished_rollout():
    assert row_after((1, 0.0, True))["value"] is None
    assert row_after((0, 1.0, True), (2, 0.0, True), (3, 0.0, True))["value"] == 1
    assert row_after((0, 1.0, True), (2, 0.0, True), (3, 0.0, True), (1, 1.0, True))["value"] == 0.5


def test_errors_and_unfaithful_restores_are_left_out_and_bracketed():
    outcomes = (0, 0.5, True), (1, "node_lost", True), (2, 1.0, False), (3, 1.0, None)
    row = row_after(*outcomes)
    assert (row["n"], row["n_errors"], row["n_unclear"], row["n_unfaithful"], row["value"]) == (1, 1, 0, 2, 0.5)
    assert (row["value_low"], row["value_high"]) == (0.5 / 4, 3.5 / 4)
    assert (row["ci_low"], row["ci_high"]) == interval(0.5, 1)
    assert row_after(*outcomes, count_unfaithful=True)["value"] == 2.5 / 3


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (("restore_unfaithful", False, 0), "restore_unfaithful"),
        ((0.0, None), "restore_unfaithful"),
        (("never_acted", True, 0), "never_acted"),
        ((0.0, True, 0), "never_acted"),
        (("actor_lost",), "errors"),
        (("verifier_failed",), "unclear_errors"),
    ],
)
def test_a_state_without_a_value_says_why(outcome, cause):
    row = row_after((0, *outcome))
    assert (row["value"], row["no_value_cause"]) == (None, cause) and row["no_value_reason"]


def test_an_error_of_unclear_blame_widens_the_interval_and_past_a_tenth_there_is_no_value():
    passes = [(index, 1.0) for index in range(9)]
    row = row_after(*passes, (9, "verifier_failed"), rollouts_per_state=11)
    assert (row["value"], row["n"], row["n_unclear"], row["no_value_cause"]) == (1, 9, 1, None)
    assert (row["ci_low"], row["ci_high"], ends_of(row)) == (interval(9, 10)[0], 1, (0.9, 1))
    row = row_after(*passes, (9, "verifier_failed"), (10, "internal"), rollouts_per_state=11)
    assert (row["value"], row["ci_low"]) == (None, interval(9, 11)[0]) and "2 of 11" in row["no_value_reason"]


@pytest.mark.parametrize(("error", "holds"), [("node_lost", True), ("verifier_failed", False)])
def test_a_drop_or_an_advantage_is_given_only_if_it_holds_whatever_the_unclear_rewards(error, holds):
    sampler = sampler_of(STATES, rollouts_per_state=20)
    for state, passes in zip(STATES, (14, 5, 4), strict=True):
        for index in range(20):
            store(sampler, state, index, error if index >= 18 else float(index < passes))
    steep, slight = table(sampler, "advantages")
    assert (steep["significant_drop"], steep["advantage"]) == (holds, pytest.approx(-0.5))
    assert slight["advantage"] == (pytest.approx(-1 / 18) if holds else None)


def test_rewards_outside_the_unit_range_get_a_mean_and_no_bounds():
    row = row_after((0, 7.0, True), (1, -1.0, True))
    assert (row["value"], row["ci_low"], row["ci_high"], row.get("value_low")) == (3, None, None, None)


@settings(max_examples=30)
@given(st.integers(1, 12), st.integers(1, 12), fractions, fractions)
def test_a_difference_is_covered_exactly_and_equal_means_are_not_told_apart(n, m, p, q):
    missed = wrong = 0
    for (k, one), (j, other) in itertools.product(enumerate(binomial(n, p)), enumerate(binomial(m, q))):
        low, high = difference(Mean(k, n), Mean(j, m))
        missed += one * other * (not low - 1e-9 <= p - q <= high + 1e-9)
        wrong += one * binomial(m, p)[j] * exceeds(Mean(k, n), Mean(j, m), 0.01)
    assert missed <= 0.05 and wrong <= 0.01


@pytest.mark.parametrize("p", [0.01, 0.2, 0.5, 0.9])
def test_an_adaptive_interval_holds_even_for_one_who_looks_after_every_rollout(p):
    """The exact probability that it ever misses."""
    alive = {0: 1.0}
    for count in range(1, 81):
        reached = {k: alive.get(k, 0) * (1 - p) + alive.get(k - 1, 0) * p for k in range(count + 1)}
        alive = {
            k: mass for k, mass in reached.items() if interval(k, count, 0.3)[0] <= p <= interval(k, count, 0.3)[1]
        }
    assert 0.95 <= sum(alive.values()) < 1


def test_quick_finishers_cannot_end_the_sampling():
    settings = {"rollouts_per_state": 20, "target_width": 0.6}
    row = row_after(*[(index, 0.0) for index in range(1, 8)], **settings)
    assert (row["n"], row["n_planned"], row["stopped_by"]) == (0, 8, None)
    row = row_after(*[(index, 0.0) for index in range(20)], **settings)
    assert (row["n"], row["stopping_rule"], row["stopped_by"]) == (8, "adaptive", "width")
    row = row_after(*[(index, float(index % 2)) for index in range(20)], **settings | {"target_width": 0.5})
    assert (row["n"], row["stopped_by"]) == (20, "budget") and row_after()["stopping_rule"] == "fixed"


def test_advantages_are_differences_of_discounted_returns():
    sampler = sampler_of(STATES, states=[0, 2], rollouts_per_state=2, discount=0.5)
    for step, index, reward, steps in [(0, 0, 1, 3), (0, 1, 1, 2), (2, 0, 1, 1), (2, 1, 0, 1)]:
        store(sampler, STATES[step], index, reward, steps=steps)
    store(sampler, None, 0, 1, steps=3)
    rows = table(sampler, "advantages")
    found = [(row["step"], row["next_step"], row["value"], row["next_value"], row["advantage"]) for row in rows]
    assert found == [(0, 2, 1, 0.5, 0.25 * 0.5 - (0.25 + 0.5) / 2), (2, 3, 0.5, 1, 0.5)]
    assert all(row["ci_low"] < row["advantage"] < row["ci_high"] and not row["significant_drop"] for row in rows)


@pytest.mark.parametrize("branch", [{}, {"search": "bisect"}, {"target_width": 0.3, "rollouts_per_state": 64}])
@pytest.mark.parametrize("bad_step", [0, 4, 10])
def test_a_real_drop_is_found_at_its_step(branch, bad_step):
    def reward(spec):
        return coin(spec, 0.97 if spec.state and spec.state.step <= bad_step else 0)

    simulation = SimulatedJob(make_job(10, **branch), length=12, reward=reward)
    steps = [row["step"] for row in with_findings(simulation)]
    assert set(steps) == {bad_step} and len(steps) >= 9


def test_a_search_takes_few_rollouts_and_tries_a_last_action_by_forcing_it():
    job = make_job(search="bisect")
    simulation = SimulatedJob(job, length=29, reward=lambda p: float(bool(p.state) and p.arm != "confirm-taken"))
    (found,) = with_findings(simulation)
    assert (found["step"], found["value"], found["next_value"], found["n_rollouts"]) == (28, 1, 0, 8 * 6 + 32)
    assert not with_findings(hopeless := SimulatedJob(job, length=29))
    assert [(row["result"], row["n_rollouts"]) for row in hopeless.table("bisections")] == [("no_value", 8)]
