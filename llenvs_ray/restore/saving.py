"""Saves a state and chooses its restore method. `auto` never takes one that the probe shows would lose something."""

from dataclasses import replace

from llenvs_ray.core.errors import ContainerLostError, MachineError, RuntimeCallError, SnapshotError
from llenvs_ray.core.records import Checkpoint, Restore, RestoreChoice, SnapshotMethod, then_replay
from llenvs_ray.env.episode import Episode
from llenvs_ray.restore.fingerprint import digest_files, fingerprint
from llenvs_ray.restore.probe import Probe, probe
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.runtimes.base import FilesDigest
from llenvs_ray.sandbox.channel import ChannelClosedError


async def save(
    episode: Episode, store: SnapshotStore | None, choice: RestoreChoice, *, dumps: bool = True
) -> Checkpoint:
    """Make the episode's present state restorable, and record what a replay of it must give.

    Without `dumps`, a state that needs an exact snapshot is left to replay.
    """
    sandbox, before = episode.sandbox, episode.checkpoint
    try:
        with episode.clock.paused():
            found = await probe(sandbox)
            checkpoint, files = await _snapshot(episode, store, choice, found, dumps)
            files = files or (None if checkpoint.is_snapshot else await digest_files(sandbox, found))
            risk = found.risk(before.risk if before else None)
            recorded = await fingerprint(sandbox, found, files, with_tmpfs=not checkpoint.is_snapshot)
            checkpoint = replace(checkpoint, fingerprint=recorded, risk=risk)
    except (ChannelClosedError, RuntimeCallError) as error:  # The next step finds out why.
        checkpoint = replace(_by_replay(episode, store, str(error)), risk=before.risk if before else None)
    except OSError as error:
        raise MachineError(f"Cannot store a snapshot: {error}.") from error
    if store and choice != "replay" and not checkpoint.is_snapshot:
        await _raise_if_lost(episode)
    # A snapshot is only as true to its history as the container that it was taken of.
    if checkpoint.restore.faithful and (origin := episode.restored) and not origin.faithful:
        cause = origin.reason if origin.faithful is False else "an unchecked replay"
        checkpoint = replace(
            checkpoint,
            restore=Restore(checkpoint.restore.method, origin.faithful, f"its container was restored: {cause}"),
        )
    episode.checkpoint = checkpoint
    return checkpoint


async def last_look(episode: Episode) -> Checkpoint | None:
    """For `runtime_probing`, the risks of an ended episode before it is graded."""
    wanted = episode.sandbox.prepared.params.runtime_probing and episode.stop_reason != "container_destroyed"
    return await save(episode, None, "replay") if wanted else None


async def _raise_if_lost(episode: Episode) -> None:
    """Where that may be why a state has no snapshot, it is better played again than stored."""
    sandbox = episode.sandbox
    if not all(sandbox.prepared.why_no_snapshot(memory=memory) for memory in (False, True)):
        with episode.clock.paused():
            if await sandbox.container.status() == "lost":
                raise ContainerLostError("The container was stopped or removed from outside.")


async def _snapshot(
    episode: Episode, store: SnapshotStore | None, choice: RestoreChoice, found: Probe, dumps: bool
) -> tuple[Checkpoint, FilesDigest | None]:
    if choice == "replay" or not store:
        return Checkpoint(Restore("replay", None)), None
    # A dump does all the work of a files-only snapshot and more, so it is never the cheaper one.
    options: list[tuple[SnapshotMethod, str | None]] = [
        ("snapshot_fs", found.beyond_files),
        ("snapshot_exact", found.beyond_memory),
    ]
    reasons: list[str] = []
    for method, loss in options:
        memory = method == "snapshot_exact"
        if choice not in ("auto", method) or (memory and not dumps):
            continue
        if why_not := episode.sandbox.prepared.why_no_snapshot(memory=memory) or (loss if choice == "auto" else None):
            reasons.append(why_not)
            continue
        try:
            snapshot_id, files = await episode.snapshotter.take(store, found, memory=memory)
        except SnapshotError as error:
            reasons.append(str(error))
        else:
            way = Restore(method, not loss, loss or "; ".join(reasons) or None)
            return Checkpoint(way, snapshot_id, len(episode.turns)), files
    return _by_replay(episode, store, "; ".join(dict.fromkeys(reasons)) or None), None


def _by_replay(episode: Episode, store: SnapshotStore | None, reason: str | None) -> Checkpoint:
    """From the nearest faithful snapshot, where there is one."""
    before = episode.checkpoint
    if before and before.is_safe_start and store and store.has(before.snapshot_id or ""):
        return Checkpoint(
            Restore(then_replay(before.restore.method), None, reason), before.snapshot_id, before.snapshot_step
        )
    return Checkpoint(Restore("replay", None, reason))
