"""Counts who needs each of a pool's snapshots, and removes the files of those that nobody needs."""

import asyncio
import json
import os
import sqlite3
from contextlib import suppress
from itertools import islice

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.restore.store import SnapshotStore

_FILES_AT_ONCE = 1000


class HeldSnapshots:
    def __init__(self, database: sqlite3.Connection, store: SnapshotStore) -> None:
        self._database, self.store, self.bytes = database, store, 0
        database.execute("create table snapshots (id primary key, holders, blobs) without rowid")
        database.execute("create table blobs (name primary key, holders, size, modified) without rowid")

    def hold(self, snapshot_id: str | None) -> None:
        if not snapshot_id:
            return
        query = "update snapshots set holders = holders + 1 where id = ? returning blobs"
        if known := self._database.execute(query, (snapshot_id,)).fetchone():
            names = json.loads(known[0])
        else:
            names = self._names(snapshot_id)
            self._database.execute("insert into snapshots values (?, 1, ?)", (snapshot_id, json.dumps(names)))
        for name in () if known else names:
            self._hold_blob(name)

    def release(self, snapshot_id: str | None) -> None:
        if not snapshot_id:
            return
        query = "update snapshots set holders = holders - 1 where id = ? returning holders, blobs"
        holders, names = self._database.execute(query, (snapshot_id,)).fetchone()
        if not holders:
            self._database.execute("delete from snapshots where id = ?", (snapshot_id,))
            for name in json.loads(names):
                self._release_blob(name)

    async def remove_unheld(self, written_before: float) -> None:
        """Remove the files that `release` spared, and those of saves that were cut short."""

        def next_files() -> list[tuple[str, float]]:
            return [(entry.name, self._status(entry.name)[1] / 1e9) for entry in islice(entries, _FILES_AT_ONCE)]

        with os.scandir(self.store.blobs.folder) as entries:
            while files := await asyncio.to_thread(next_files):
                for name, modified in files:
                    is_held = self._database.execute("select 1 from blobs where name = ?", (name,)).fetchone()
                    if not is_held and max(modified, 0) < written_before and self._status(name)[1] / 1e9 == modified:
                        self.store.blobs.remove(name)

    def _hold_blob(self, name: str) -> None:
        size, modified = self._status(name)
        query = "insert into blobs values (?, 1, ?, ?) on conflict do update set holders = holders + 1"
        query += ", modified = excluded.modified returning holders"
        self.bytes += size * (self._database.execute(query, (name, size, modified)).fetchone()[0] == 1)

    def _release_blob(self, name: str) -> None:
        query = "update blobs set holders = holders - 1 where name = ? returning holders, size, modified"
        holders, size, modified = self._database.execute(query, (name,)).fetchone()
        if not holders:
            self._database.execute("delete from blobs where name = ?", (name,))
            self.bytes -= size
            # A file that was written again may belong to a state that has not been reported yet.
            if self._status(name)[1] == modified:
                self.store.blobs.remove(name)

    def _names(self, snapshot_id: str) -> list[str]:
        with suppress(SnapshotError):  # A restore names the damage, and falls back.
            return sorted(set(self.store.blobs_of(snapshot_id)))
        return []

    def _status(self, name: str) -> tuple[int, int]:
        with suppress(FileNotFoundError):
            status = os.stat(os.path.join(self.store.blobs.folder, name))
            return status.st_size, status.st_mtime_ns
        return 0, 0
