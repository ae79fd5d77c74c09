"""Values and their intervals."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llenvs_ray.core.records import Mark, Restore, SavedState, TaskKey
from llenvs_ray.dataset.intervals import interval
from llenvs_ray.dataset.values import Values

fractions = st.floats(0, 1)


def row_after(*outcomes):
    values = Values("p", 8)
    values.add_state(SavedState("s", TaskKey("t", ""), "r", 0, None, Mark(Restore("replay", None))))
    for outcome in outcomes:
        values.add_outcome("s", *outcome)
    (row,) = values.rows()
    return row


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
    assert row_after((0, 1.0, True), (2, 0.0, True), (3, 0.0, True), (1, 1.0, None))["value"] == 0.5


def test_errors_and_unfaithful_restores_are_left_out_and_bracketed():
    row = row_after((0, 0.5, True), (1, None, True), (2, 1.0, False), (3, 1.0, None))
    assert (row["n"], row["n_errors"], row["n_unfaithful"], row["value"]) == (2, 1, 1, 0.75)
    assert (row["value_low"], row["value_high"]) == (1.5 / 4, 3.5 / 4)


def test_rewards_outside_the_unit_range_get_a_mean_and_no_bounds():
    row = row_after((0, 7.0, True), (1, -1.0, True))
    assert (row["value"], row["ci_low"], row["ci_high"], row["value_low"]) == (3, None, None, None)
