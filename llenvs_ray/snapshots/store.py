"""The durable store. A snapshot is a small JSON record that names its blobs, and is itself one."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from llenvs_ray.core.blobs import Blobs
from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.runtimes.base import Capture

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    image_id: str
    """The layers mean nothing on any other image."""
    capture: Capture
    shell_state: bytes | None


class SnapshotStore:
    def __init__(self, folder: Path) -> None:
        self.blobs = Blobs(folder)

    def put(self, snapshot: Snapshot) -> str:
        """Store a snapshot whose capture is already in `blobs`. Equal snapshots get one id."""
        record = {
            "format_version": FORMAT_VERSION,
            "image_id": snapshot.image_id,
            "layers": snapshot.capture.layers,
            "memory": snapshot.capture.memory,
            "shell_state": snapshot.shell_state and snapshot.shell_state.decode(errors="surrogateescape"),
        }
        return self.blobs.put([json.dumps(record).encode()], ".json").removesuffix(".json")

    def has(self, snapshot_id: str) -> bool:
        return (self.blobs.folder / f"{snapshot_id}.json").exists()

    def get(self, snapshot_id: str) -> Snapshot:
        record = json.loads(self.blobs.verified(f"{snapshot_id}.json").read_bytes())
        if record["format_version"] != FORMAT_VERSION:
            raise SnapshotError(f"the snapshot has format {record['format_version']}; upgrade llenvs-ray to read it")
        shell_state = record["shell_state"] and record["shell_state"].encode(errors="surrogateescape")
        return Snapshot(record["image_id"], Capture(tuple(record["layers"]), record["memory"]), shell_state)

    def keep_only(self, snapshot_ids: Iterable[str]) -> None:
        """Remove what a killed run stored for states that never became durable."""
        wanted: set[str | None] = set()
        for snapshot_id in set(snapshot_ids):
            try:
                capture = self.get(snapshot_id).capture
            except SnapshotError:
                return  # There is no telling which blobs a damaged record names, so all stay.
            wanted |= {f"{snapshot_id}.json", capture.memory, *capture.layers}
        for path in self.blobs.folder.iterdir():
            if path.name not in wanted:
                path.unlink(missing_ok=True)
