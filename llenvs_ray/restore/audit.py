"""Finds out by trying which restore methods give a trajectory's states back. One pass covers all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.core.records import Checkpoint, Turn
from llenvs_ray.env.episode import Episode
from llenvs_ray.restore.comparison import Verdict
from llenvs_ray.restore.probe import Probe, probe
from llenvs_ray.restore.replay import compare_with_record, play_again
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.sandbox.sandbox import Sandbox

type Rating = Literal["safe", "unchecked", "unsafe", "unavailable"]
type Finding = tuple[Rating, str | None]


@dataclass(frozen=True)
class StateReport:
    step: int
    methods: dict[str, Finding]

    @property
    def needs_exact(self) -> bool:
        """It holds more than files, and no replay can be shown to give that back."""
        return self.methods["snapshot_fs"][0] == "unsafe" and self.methods["replay"][0] != "safe"


async def audit(
    prepared: PreparedTask, turns: Sequence[Turn], checkpoints: Sequence[Checkpoint], trials: int
) -> list[StateReport]:
    """`marks` has one for each state, from step 0. The first replay also tries the dumps."""
    replays: list[list[Verdict]] = [[] for _ in checkpoints]
    dumps: list[Finding] = []
    for trial in range(trials):
        episode, divergence = Episode(await Sandbox.start(prepared), turns), None
        try:
            for step, checkpoint in enumerate(checkpoints):
                differs = await play_again(episode, step - 1, turns[step - 1]) if step else None
                divergence = divergence or differs
                replays[step].append(
                    (False, divergence)
                    if divergence
                    else await compare_with_record(episode.sandbox, checkpoint.fingerprint)
                )
                if trial == 0:
                    dumps.append(await _try_dump(episode, await probe(episode.sandbox), dumps))
        finally:
            await episode.sandbox.close()
    return [
        StateReport(
            step, {"replay": _worst(verdicts), "snapshot_fs": _files_only(prepared, checkpoint), "snapshot_exact": dump}
        )
        for step, (checkpoint, verdicts, dump) in enumerate(zip(checkpoints, replays, dumps, strict=True))
    ]


def _worst(verdicts: list[Verdict]) -> Finding:
    ratings: dict[bool | None, Rating] = {False: "unsafe", None: "unchecked", True: "safe"}
    faithful, why = min(verdicts, key=lambda verdict: list(ratings).index(verdict[0]))
    return ratings[faithful], why


def _files_only(prepared: PreparedTask, checkpoint: Checkpoint) -> Finding:
    if not checkpoint.fingerprint:
        return "unchecked", checkpoint.restore.reason
    if checkpoint.fingerprint.unseen:
        return "unsafe", checkpoint.fingerprint.unseen
    return ("unavailable", why) if (why := prepared.why_no_snapshot(memory=False)) else ("safe", None)


async def _try_dump(episode: Episode, found: Probe, before: list[Finding]) -> Finding:
    """A state with nothing but files is dumped like any other such state, so one try stands for all."""
    prepared = episode.sandbox.prepared
    if why := prepared.why_no_snapshot(memory=True):
        return "unavailable", why
    if found.beyond_memory:
        return "unsafe", found.beyond_memory
    if not found.beyond_files and ("safe", None) in before:
        return "safe", None
    store = SnapshotStore(prepared.runtime.scratch / "audit")
    store.blobs.folder.mkdir(exist_ok=True)
    try:
        snapshot = store.get((await episode.snapshotter.take(store, found, memory=True))[0])
        await (await Sandbox.copy(prepared, snapshot.capture, store.blobs, None)).close()
    except SnapshotError as error:
        return "unavailable", str(error)
    return "safe", None
