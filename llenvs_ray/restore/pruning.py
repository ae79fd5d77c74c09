"""Removes a trajectory's snapshots once nothing more starts from them, while other trajectories go on writing."""

from collections import Counter, defaultdict
from contextlib import suppress

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.restore.store import SnapshotStore


class Pruner:
    def __init__(self, store: SnapshotStore) -> None:
        self._store = store
        self._held: defaultdict[str, set[str]] = defaultdict(set)
        self._holders: Counter[str] = Counter()
        self._written: dict[str, int] = {}

    def hold(self, trajectory: str, snapshot_id: str) -> None:
        with suppress(SnapshotError, FileNotFoundError):
            for name in set(self._store.blobs_of(snapshot_id)) - self._held[trajectory]:
                self._written[name] = self._modified(name)
                self._held[trajectory].add(name)
                self._holders[name] += 1

    def release(self, trajectory: str) -> None:
        for name in self._held.pop(trajectory, ()):
            self._holders[name] -= 1
            if not self._holders[name]:
                del self._holders[name]
                with suppress(FileNotFoundError):
                    # A file that was written again belongs to a new state, which has not been reported yet.
                    if self._written.pop(name) == self._modified(name):
                        self._store.blobs.remove(name)

    def _modified(self, name: str) -> int:
        return (self._store.blobs.folder / name).stat().st_mtime_ns
