"""Snapshots of replays that matched their record, so that a run plays a prefix once and not for every rollout.

They are on this node and last for the run. Trajectories whose actions and results are equal share them.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.core.files import publish, staged
from llenvs_ray.core.ids import digest
from llenvs_ray.core.records import Fingerprint, Turn
from llenvs_ray.env.episode import Episode
from llenvs_ray.restore.probe import probe
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.sandbox.prepared_task import PreparedTask


def history_ids(prepared: PreparedTask, prefix: Sequence[Turn]) -> list[str]:
    """An id for each state from step 0 on, which covers the actions that led to it and what they printed."""
    ids = [digest(prepared.task.key, prepared.image.id, prepared.params.mode)]
    for turn in prefix:
        ids.append(digest(ids[-1], turn.action, turn.observation, turn.exit_code, turn.late, turn.sequel))
    return ids


class ReplayCache:
    def __init__(self, prepared: PreparedTask, prefix: Sequence[Turn], quota: int) -> None:
        self._memory = bool(prepared.why_no_snapshot(memory=False))
        self._possible = not prepared.why_no_snapshot(memory=self._memory)
        self._names = prepared.runtime.scratch / "shortcuts"
        self.store = SnapshotStore(self._names / "store", quota)
        self._histories = history_ids(prepared, prefix)

    def find(self, step: int, recorded: Fingerprint | None) -> tuple[str, str] | None:
        """A snapshot's id, and the method by which its container was restored."""
        with suppress(FileNotFoundError):
            snapshot_id, method = self._name(step, recorded).read_text().split()
            return snapshot_id, method
        return None

    def pays(self, episode: Episode, recorded: Fingerprint | None, replayed_seconds: float) -> bool:
        """Whether one could be left here, at less cost than the replay that it would spare."""
        cost = episode.snapshotter.seconds["dump" if self._memory else "files"]
        return self._possible and bool(recorded and recorded.files and not recorded.unseen) and replayed_seconds > cost

    async def leave(self, episode: Episode, step: int, recorded: Fingerprint | None, method: str) -> None:
        self.store.blobs.folder.mkdir(parents=True, exist_ok=True)
        with suppress(SnapshotError, OSError), staged(self._names) as file:
            snapshot_id, _ = await episode.snapshotter.take(
                self.store, await probe(episode.sandbox), memory=self._memory
            )
            file.write_text(f"{snapshot_id} {method}")
            publish(file, self._name(step, recorded))

    def _name(self, step: int, recorded: Fingerprint | None) -> Path:
        return self._names / digest(self._histories[step], repr(recorded))
