"""Brings a new container to a saved state, and records the way that it really took."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

from llenvs_ray.core.errors import SnapshotError, UnfaithfulRestoreError
from llenvs_ray.core.records import Checkpoint, Fingerprint, Restore, RestoreMethod, Turn, then_replay
from llenvs_ray.env.episode import Episode
from llenvs_ray.restore.comparison import step_difference, why_not_comparable
from llenvs_ray.restore.machine import this_machine
from llenvs_ray.restore.reference_replay import reference_fingerprint
from llenvs_ray.restore.replay import compare_with_record, play_again
from llenvs_ray.restore.replay_cache import ReplayCache
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.sandbox.sandbox import Sandbox


@dataclass(frozen=True)
class _Start:
    step: int
    method: RestoreMethod
    snapshot_id: str
    store: SnapshotStore


async def restore(
    prepared: PreparedTask,
    checkpoint: Checkpoint,
    prefix: Sequence[Turn],
    store: SnapshotStore | None,
    earlier: Iterable[Checkpoint] = (),
    replay_cache_bytes: int = 0,
) -> Episode:
    """From the newest snapshot that works, or from the task's start, and then by a checked replay of the rest.

    `earlier` has the marks of the states before, from step 0. Replays leave shortcuts of up to `shortcut_bytes`.
    """
    causes = [] if checkpoint.is_snapshot else [checkpoint.restore.reason]
    if store and checkpoint.snapshot_id and checkpoint.is_snapshot:
        own = _Start(len(prefix), checkpoint.restore.method, checkpoint.snapshot_id, store)
        if sandbox := await _copy(prepared, own, causes):
            return Episode(sandbox, prefix, checkpoint, checkpoint.restore)
    checkpoints = dict(enumerate(earlier)) | {len(prefix): checkpoint}
    replay_cache = ReplayCache(prepared, prefix, replay_cache_bytes) if replay_cache_bytes else None
    replay = partial(_by_replay, prepared, prefix, checkpoints, store, causes)
    recorded = checkpoint.fingerprint or await reference_fingerprint(prepared, prefix, partial(replay, None, None))
    return await replay(replay_cache, recorded)


async def check_restored(
    prepared: PreparedTask, checkpoint: Checkpoint, prefix: Sequence[Turn], make: Callable[[], Awaitable[Episode]]
) -> Episode:
    """Have the caller's own code `make` an episode at the end of `prefix`, and check it as a replay would be.

    Where that code used one of the engine's restores, the verdict on that one stands.
    """
    episode = await make()
    try:
        if not (episode.restored and episode.turns == list(prefix)):
            steps = map(step_difference, range(len(prefix)), prefix, episode.turns)
            if why := next(filter(None, steps), None):
                episode.restored = Restore("replay", False, why)
            else:
                replay = partial(_by_replay, prepared, prefix, {len(prefix): checkpoint}, None, [], None, None)
                with episode.clock.paused():
                    recorded = checkpoint.fingerprint or await reference_fingerprint(prepared, prefix, replay)
                    episode.restored = Restore("replay", *await compare_with_record(episode.sandbox, recorded))
    except BaseException:
        await episode.sandbox.close()
        raise
    episode.turns = list(prefix)
    return episode


def foreseen_doubt(checkpoint: Checkpoint) -> Restore | None:
    """The verdict on a restore that cannot be faithful, where that shows without starting a container."""
    if checkpoint.is_snapshot:
        return None if checkpoint.restore.faithful else checkpoint.restore
    if why := checkpoint.fingerprint and why_not_comparable(checkpoint.fingerprint):
        return Restore(checkpoint.restore.method, None, _joined(why, checkpoint.restore.reason))
    return None


def refusal(task: str, step: int, way: Restore) -> UnfaithfulRestoreError:
    """For a restore that is not known to be faithful."""
    verdict = "is not faithful" if way.faithful is False else "cannot be checked"
    return UnfaithfulRestoreError(f"The restore of step {step} of {task} by {way.method} {verdict}: {way.reason}.")


async def _by_replay(
    prepared: PreparedTask,
    prefix: Sequence[Turn],
    checkpoints: Mapping[int, Checkpoint],
    store: SnapshotStore | None,
    causes: list[str | None],
    replay_cache: ReplayCache | None,
    recorded: Fingerprint | None,
) -> Episode:
    method: RestoreMethod
    for start in _starts(checkpoints, store, replay_cache):
        if sandbox := await _copy(prepared, start, causes):
            step, method = start.step, then_replay(start.method)
            break
    else:
        step, method, sandbox = 0, "replay", await Sandbox.start(prepared)
    episode = Episode(sandbox, prefix, checkpoints[len(prefix)])
    try:
        with episode.clock.paused():
            divergence = await _play_from(episode, step, checkpoints, method, replay_cache)
            faithful, why = await compare_with_record(sandbox, recorded)
    except BaseException:
        await sandbox.close()
        raise
    if divergence:
        faithful, why = False, _joined(why if faithful is False else None, divergence)
    episode.restored = Restore(method, faithful, _joined(why if faithful is False else None, *causes, why))
    return episode


def _joined(*reasons: str | None) -> str | None:
    """Without the causes that an earlier reason has named already."""
    kept: list[str] = []
    for cause in (cause for reason in reasons if reason for cause in reason.split("; ")):
        kept += [] if any(each.endswith(cause) for each in kept) else [cause]
    return "; ".join(kept) or None


def _starts(
    checkpoints: Mapping[int, Checkpoint], store: SnapshotStore | None, replay_cache: ReplayCache | None
) -> Iterator[_Start]:
    """Nearest first, without the last state's own snapshot."""
    last = max(checkpoints)
    safe = {
        checkpoint.snapshot_step: checkpoint
        for checkpoint in checkpoints.values()
        if checkpoint.is_safe_start and checkpoint.snapshot_step != last
    }
    for step in range(last, -1, -1):
        if replay_cache and step in checkpoints and (found := replay_cache.find(step, checkpoints[step].fingerprint)):
            yield _Start(step, cast(RestoreMethod, found[1]), found[0], replay_cache.store)
        if store and (checkpoint := safe.get(step)) and checkpoint.snapshot_id:
            yield _Start(step, checkpoint.restore.method, checkpoint.snapshot_id, store)


async def _copy(prepared: PreparedTask, start: _Start, causes: list[str | None]) -> Sandbox | None:
    """Adds to `causes` why there is none. What failed for a later snapshot is not tried again."""
    known, note = " ".join(filter(None, causes)), ""
    try:
        snapshot = start.store.get(start.snapshot_id)
        if snapshot.image_id != prepared.image.id:
            raise SnapshotError("the task's image was rebuilt after the snapshot was taken")
        here = this_machine(prepared.params.environment_type)
        if there := snapshot.machine:
            if why := there.why_not_on(here):
                raise SnapshotError(why)
            note = "" if there.kernel == here.kernel else f" (taken on Linux {there.kernel}, and this is {here.kernel})"
        if any(name in known for name in snapshot.capture.blobs) or (note and note in known):
            return None
        copy = partial(Sandbox.copy, prepared, snapshot.capture, start.store.blobs, snapshot.shell_state)
        with suppress(SnapshotError):  # The cause may pass, as when Podman's service dies, and a replay is worse.
            return await copy()
        return await copy()
    except SnapshotError as error:
        if len(set(causes)) < 3:
            causes.append(f"{error}{note}")
        return None


async def _play_from(
    episode: Episode,
    first: int,
    checkpoints: Mapping[int, Checkpoint],
    method: RestoreMethod,
    replay_cache: ReplayCache | None,
) -> str | None:
    """Returns how the first step that differed from its record did."""
    divergence, since = None, time.monotonic()
    for step in range(first, len(episode.turns)):
        differs = await play_again(episode, step, episode.turns[step])
        divergence = divergence or differs
        here = checkpoints[step + 1].fingerprint if step + 1 in checkpoints else None
        if replay_cache and not divergence and replay_cache.pays(episode, here, time.monotonic() - since):
            if (await compare_with_record(episode.sandbox, here))[0]:
                await replay_cache.leave(episode, step + 1, here, method)
            since = time.monotonic()
    return divergence
