"""Loads the states of a dataset when a pool opens it: all that a job saved, and those that were still leased."""

from collections.abc import Collection, Iterator
from pathlib import Path

from llenvs_ray.core.errors import JobError
from llenvs_ray.core.records import TaskKey, Turn
from llenvs_ray.core.rows import Row
from llenvs_ray.core.states import Checkpoint, StateKey
from llenvs_ray.dataset import parquet, tables
from llenvs_ray.dataset.folder import LEASES, DatasetFolder
from llenvs_ray.groups.states import FOR_EVER, LeasedStates
from llenvs_ray.restore.store import SnapshotStore

_APART_SECONDS = 1e-6


def load_states(folder: DatasetFolder, states: LeasedStates, tasks: Collection[TaskKey]) -> dict[StateKey, Checkpoint]:
    """Each lease starts anew. Returns one state of each task, which names the image that the task was played on."""
    leases, store, lease_end = folder.read_json(LEASES), SnapshotStore(folder.leased_snapshots), states.lease_end()
    ranks = {state_id: rank for rank, state_id in enumerate(leases.get("states", ()))}
    examples: dict[TaskKey, tuple[StateKey, Checkpoint]] = {}
    ancestors: set[str] = set()

    def add(file: Path, expiries: dict[str, float | None]) -> None:
        for row, turn in _with_turns(file, expiries):
            if (key := tables.state_key_from(row)).task in tasks:
                checkpoint = tables.checkpoint_from(row)
                states.add(key, row["parent_state_id"], turn, checkpoint, expiries[key.state_id], bool(row["moved"]))
                examples.setdefault(key.task, (key, checkpoint))

    # A state is stored after its ancestors. So going backwards, it is known by then whether one is needed.
    for file in reversed(folder.pool_files("states")):
        is_after_leases, expiries = file.name > leases.get("last_batch", ""), dict[str, float | None]()
        for row in reversed(list(parquet.rows([file], ("state_id", "parent_state_id", "snapshot_id")))):
            state_id, snapshot_id = row["state_id"], row["snapshot_id"]
            if (is_after_leases or state_id in ranks) and (not snapshot_id or store.has(snapshot_id)):
                expiries[state_id] = lease_end - (len(ranks) - ranks.get(state_id, len(ranks))) * _APART_SECONDS
            elif state_id in ancestors:
                expiries[state_id] = None
            if state_id in expiries:
                ancestors.discard(state_id)
                ancestors.add(row["parent_state_id"])
        add(file, expiries)
    for file in folder.committed("states"):
        add(file, {row["state_id"]: FOR_EVER for row in parquet.rows([file], ("state_id",))})
    return dict(examples.values())


def _with_turns(file: Path, state_ids: Collection[str]) -> Iterator[tuple[Row, Turn | None]]:
    """Yield these states of a file, each with the turn that led to it."""
    rows = [row for row in parquet.rows([file] if state_ids else []) if row["state_id"] in state_ids]
    yield from ((row, None) for row in rows if not row["step"])
    later = {(row["rollout_id"], row["step"] - 1): row for row in rows if row["step"]}
    steps_file = file.parent.with_name("steps") / file.name
    for step in parquet.rows([steps_file] if later else [], None, {rollout_id for rollout_id, _ in later}):
        if row := later.pop((step["rollout_id"], step["step"]), None):
            yield row, tables.turn_from(step)
    if later:
        raise JobError(f"{steps_file} lacks steps of rollout {min(later)[0]}. Put back a good copy.")
