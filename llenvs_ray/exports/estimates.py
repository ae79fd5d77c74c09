"""Reads a dataset's values and Q-values under the current counting rules.

Values in a dataset of format 1 include unchecked replays and rollouts whose policy never acted, and leave out errors of
unclear blame. For such a dataset, the values are recomputed in memory from the rollouts.
"""

from collections.abc import Iterator

from llenvs_ray.core.config import Job
from llenvs_ray.core.rows import Row, overflowed_at_once
from llenvs_ray.dataset.derived import DerivedTables
from llenvs_ray.dataset.reader import Reader
from llenvs_ray.dataset.tables import state_key_from
from llenvs_ray.sampling.branch_sampler import BranchSampler

_NO_TIME_SECONDS = 0.5
"""If a first action came too late after less thinking than this, the policy had no time to begin with."""


def estimates(reader: Reader, table: str, *, count_unchecked: bool) -> Iterator[Row]:
    """Yield the rows of the table `values` or `q_values`."""
    if all(row["n_unclear"] is not None for row in reader.rows(table, ("n_unclear",))):
        yield from reader.rows(table)
        return
    sampler, idle = BranchSampler(reader.manifest.job), never_acted(reader)
    for state in sorted(map(state_key_from, reader.rows("states")), key=lambda state: state.step):
        sampler.add_state(state)
    for row in reader.rows("rollouts"):
        if count_unchecked and row["restore_faithful"] is None:
            row["restore_faithful"] = True
        sampler.add_rollout(row | {"n_steps": 0} if row["rollout_id"] in idle else row)
    for batch in DerivedTables().update(sampler.changed_estimates())[table].to_batches():
        yield from batch.to_pylist()


def never_acted(reader: Reader) -> set[str]:
    """Return the ids of one-step branches that got a reward although their policy had no time or context to act."""
    job, names = reader.manifest.job, ("rollout_id", "state_id", "n_steps", "error", "stop_reason", "arm")
    one_step = [
        row for row in reader.rows("rollouts", names) if row["state_id"] and row["n_steps"] == 1 and not row["error"]
    ]
    found = {row["rollout_id"] for row in one_step if overflowed_at_once(row)}
    if job.source and (
        timed_out := {row["rollout_id"] for row in one_step if row["stop_reason"] == "trajectory_timeout"}
    ):
        steps = reader.rows("steps", ("rollout_id", "late", "wait_seconds"), timed_out)
        found |= {row["rollout_id"] for row in steps if _had_no_time(job, row)}
    return found


def _had_no_time(job: Job, step: Row) -> bool:
    return step["late"] and (not job.environment.params.charges_thinking or step["wait_seconds"] < _NO_TIME_SECONDS)
