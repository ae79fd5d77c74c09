"""Finds the stored rollouts of a request that is sent again, without searching the whole dataset."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llenvs_ray.core.records import Turn
from llenvs_ray.core.rows import Row
from llenvs_ray.dataset import parquet
from llenvs_ray.dataset.folder import DatasetFolder
from llenvs_ray.dataset.tables import turn_from


class StoredRollout(NamedTuple):
    row: Row
    turns: list[Turn]
    """Its own, without its prefix."""
    state_ids: list[str]


class GroupBatches:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("create table batches (group_id, batch, primary key (group_id, batch)) without rowid")

    def add(self, group_id: str, batch: str) -> None:
        self._database.execute("insert or ignore into batches values (?, ?)", (group_id, batch))

    def of(self, group_id: str) -> list[str]:
        """Return the names of the journals that got rollouts of this group."""
        return [
            batch for (batch,) in self._database.execute("select batch from batches where group_id = ?", (group_id,))
        ]


def read_rollouts(folder: DatasetFolder, batches: Sequence[str], rollout_ids: set[str]) -> list[StoredRollout]:
    def rows(table: str, *commits: str) -> Iterator[Row]:
        files = (folder.path / table / f"{batch}-{commit}.parquet" for batch in batches for commit in commits)
        return parquet.rows([file for file in files if file.exists()], None, rollout_ids)

    turns, state_ids = defaultdict[str, list[Turn]](list), defaultdict[str, list[str]](list)
    for row in rows("steps", "states", "rollouts"):
        turns[row["rollout_id"]].append(turn_from(row))
    for row in rows("states", "states"):
        state_ids[row["rollout_id"]].append(row["state_id"])
    return [
        StoredRollout(row, turns[row["rollout_id"]], state_ids[row["rollout_id"]])
        for row in rows("rollouts", "rollouts")
    ]
