"""Statistical guarantees that take many thousands of simulated rollouts, which is too slow for `make test-unit`."""

import pytest
from support.simulation import SimulatedJob, adaptive_sampling, coin, make_job, with_findings


def test_adaptive_sampling_reaches_its_width_with_fewer_rollouts():
    rollouts, coverage, widest = adaptive_sampling(states=100, seed=0)
    assert rollouts <= 0.6 * 256 and coverage >= 0.95 and widest <= 0.1257


@pytest.mark.parametrize(
    "branch", [{}, {"search": "bisect"}, {"actions": {"sampled": 3}, "states": [0, 1]}, {"target_width": 0.6}]
)
def test_constant_values_give_findings_in_at_most_one_of_twenty_trajectories(branch):
    job = make_job(100, rollouts_per_state=32 if "target_width" in branch else 8, **branch)
    simulation = SimulatedJob(job, length=8, reward=lambda spec: coin(spec, 0.5 * bool(spec.state)))
    assert len({row["rollout_id"] for row in with_findings(simulation)}) <= 5
    values = [row["value"] for row in simulation.table("values")]
    assert max(values) - min(values) > 0.5
