"""Chooses a state's restore method. `auto` never takes one that the probe shows would lose something."""

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.core.records import Restore, RestoreChoice, RestoreMethod
from llenvs_ray.shell.channel import ChannelClosedError
from llenvs_ray.shell.sandbox import Sandbox
from llenvs_ray.snapshots.capture import take_snapshot
from llenvs_ray.snapshots.probe import probe
from llenvs_ray.snapshots.store import SnapshotStore


async def save(sandbox: Sandbox, store: SnapshotStore, choice: RestoreChoice) -> tuple[Restore, str | None]:
    """Make the sandbox's present state restorable. Returns how, and the snapshot's id if that takes one."""
    if choice == "replay":
        return Restore("replay", None), None
    try:
        return await _snapshot(sandbox, store, choice)
    except ChannelClosedError as error:  # The next step finds out why.
        return Restore("replay", None, str(error)), None


async def _snapshot(sandbox: Sandbox, store: SnapshotStore, choice: RestoreChoice) -> tuple[Restore, str | None]:
    runtime, found = sandbox.stage.runtime, await probe(sandbox)
    cheapest_first: list[tuple[RestoreMethod, str | None, str | None]] = [
        ("snapshot_fs", runtime.why_no_layers, found.beyond_files),
        ("snapshot_exact", runtime.why_no_memory, found.beyond_memory),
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
            return Restore(method, not loss, loss or "; ".join(reasons) or None), snapshot_id
    return Restore("replay", None, "; ".join(dict.fromkeys(reasons))), None
