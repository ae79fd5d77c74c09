"""Chooses a state's restore method. `auto` never takes one that the probe shows would lose something."""

from llenvs_ray.core.errors import MachineError, SnapshotError
from llenvs_ray.core.records import Mark, Restore, RestoreChoice, RestoreMethod
from llenvs_ray.env.episode import Episode
from llenvs_ray.shell.channel import ChannelClosedError
from llenvs_ray.shell.sandbox import Sandbox
from llenvs_ray.snapshots.capture import take_snapshot
from llenvs_ray.snapshots.probe import probe
from llenvs_ray.snapshots.store import SnapshotStore


async def save(episode: Episode, store: SnapshotStore | None, choice: RestoreChoice) -> Mark:
    """Make the episode's present state restorable."""
    if choice == "replay" or not store:
        return Mark(Restore("replay", None))
    if why := episode.sandbox.stage.why_no_snapshot(memory=False):
        return Mark(Restore("replay", None, why))
    try:
        with episode.paused():
            mark = await _snapshot(episode.sandbox, store, choice)
    except ChannelClosedError as error:  # The next step finds out why.
        return Mark(Restore("replay", None, str(error)))
    except OSError as error:
        raise MachineError(f"Cannot write to {store.blobs.folder}: {error.strerror}.") from error
    # A snapshot is only as true to its history as the container that it was taken of.
    if mark.restore.faithful and (origin := episode.restored) and not origin.faithful:
        cause = origin.reason if origin.faithful is False else "an unchecked replay"
        return Mark(
            Restore(mark.restore.method, origin.faithful, f"its container was restored: {cause}"), mark.snapshot_id
        )
    return mark


async def _snapshot(sandbox: Sandbox, store: SnapshotStore, choice: RestoreChoice) -> Mark:
    found = await probe(sandbox)
    cheapest_first: list[tuple[RestoreMethod, str | None, str | None]] = [
        ("snapshot_fs", None, found.beyond_files),
        ("snapshot_exact", sandbox.stage.why_no_snapshot(memory=True), found.beyond_memory),
    ]
    reasons: list[str] = []
    for method, obstacle, loss in cheapest_first:
        if choice not in ("auto", method):
            continue
        if why_not := obstacle or (loss if choice == "auto" else None):
            reasons.append(why_not)
            continue
        try:
            snapshot_id = await take_snapshot(sandbox, store, memory=method == "snapshot_exact", idle=found.idle)
        except SnapshotError as error:
            reasons.append(str(error))
        else:
            return Mark(Restore(method, not loss, loss or "; ".join(reasons) or None), snapshot_id)
    return Mark(Restore("replay", None, "; ".join(dict.fromkeys(reasons))))
