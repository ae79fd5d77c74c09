"""Brings a new container to a saved state, and records the way that it really took."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

from llenvs_ray.core.errors import SnapshotError, UnfaithfulRestoreError
from llenvs_ray.core.records import Fingerprint, Mark, Restore, RestoreMethod, Turn, then_replay
from llenvs_ray.env.episode import Episode
from llenvs_ray.restore.comparison import step_difference, why_not_comparable
from llenvs_ray.restore.replay import judge, play_again
from llenvs_ray.restore.shortcuts import Shortcuts
from llenvs_ray.restore.witness import witness
from llenvs_ray.shell.sandbox import Sandbox
from llenvs_ray.shell.stage import Stage
from llenvs_ray.snapshots.machine import this_machine
from llenvs_ray.snapshots.store import SnapshotStore


@dataclass(frozen=True)
class _Start:
    step: int
    method: RestoreMethod
    snapshot_id: str
    store: SnapshotStore


async def restore(
    stage: Stage,
    mark: Mark,
    prefix: Sequence[Turn],
    store: SnapshotStore | None,
    earlier: Iterable[Mark] = (),
    shortcut_bytes: int = 0,
) -> Episode:
    """From the newest snapshot that works, or from the task's start, and then by a checked replay of the rest.

    `earlier` has the marks of the states before, from step 0. Replays leave shortcuts of up to `shortcut_bytes`.
    """
    causes = [] if mark.is_snapshot else [mark.restore.reason]
    if store and mark.snapshot_id and mark.is_snapshot:
        own = _Start(len(prefix), mark.restore.method, mark.snapshot_id, store)
        if sandbox := await _copy(stage, own, causes):
            return Episode(sandbox, prefix, mark, mark.restore)
    marks = dict(enumerate(earlier)) | {len(prefix): mark}
    shortcuts = Shortcuts(stage, prefix, shortcut_bytes) if shortcut_bytes else None
    replay = partial(_by_replay, stage, prefix, marks, store, causes)
    recorded = mark.fingerprint or await witness(stage, prefix, partial(replay, None, None))
    return await replay(shortcuts, recorded)


async def check_restored(
    stage: Stage, mark: Mark, prefix: Sequence[Turn], make: Callable[[], Awaitable[Episode]]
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
                replay = partial(_by_replay, stage, prefix, {len(prefix): mark}, None, [], None, None)
                with episode.clock.paused():
                    recorded = mark.fingerprint or await witness(stage, prefix, replay)
                    episode.restored = Restore("replay", *await judge(episode.sandbox, recorded))
    except BaseException:
        await episode.sandbox.close()
        raise
    episode.turns = list(prefix)
    return episode


def foreseen_doubt(mark: Mark) -> Restore | None:
    """The verdict on a restore that cannot be faithful, where that shows without starting a container."""
    if mark.is_snapshot:
        return None if mark.restore.faithful else mark.restore
    if why := mark.fingerprint and why_not_comparable(mark.fingerprint):
        return Restore(mark.restore.method, None, _joined(why, mark.restore.reason))
    return None


def refusal(task: str, step: int, way: Restore) -> UnfaithfulRestoreError:
    """For a restore that is not known to be faithful."""
    verdict = "is not faithful" if way.faithful is False else "cannot be checked"
    return UnfaithfulRestoreError(f"The restore of step {step} of {task} by {way.method} {verdict}: {way.reason}.")


async def _by_replay(
    stage: Stage,
    prefix: Sequence[Turn],
    marks: Mapping[int, Mark],
    store: SnapshotStore | None,
    causes: list[str | None],
    shortcuts: Shortcuts | None,
    recorded: Fingerprint | None,
) -> Episode:
    method: RestoreMethod
    for start in _starts(marks, store, shortcuts):
        if sandbox := await _copy(stage, start, causes):
            step, method = start.step, then_replay(start.method)
            break
    else:
        step, method, sandbox = 0, "replay", await Sandbox.start(stage)
    episode = Episode(sandbox, prefix, marks[len(prefix)])
    try:
        with episode.clock.paused():
            divergence = await _play_from(episode, step, marks, method, shortcuts)
            faithful, why = await judge(sandbox, recorded)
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


def _starts(marks: Mapping[int, Mark], store: SnapshotStore | None, shortcuts: Shortcuts | None) -> Iterator[_Start]:
    """Nearest first, without the last state's own snapshot."""
    last = max(marks)
    safe = {mark.snapshot_step: mark for mark in marks.values() if mark.is_safe_start and mark.snapshot_step != last}
    for step in range(last, -1, -1):
        if shortcuts and step in marks and (found := shortcuts.find(step, marks[step].fingerprint)):
            yield _Start(step, cast(RestoreMethod, found[1]), found[0], shortcuts.store)
        if store and (mark := safe.get(step)) and mark.snapshot_id:
            yield _Start(step, mark.restore.method, mark.snapshot_id, store)


async def _copy(stage: Stage, start: _Start, causes: list[str | None]) -> Sandbox | None:
    """Adds to `causes` why there is none. What failed for a later snapshot is not tried again."""
    known, note = " ".join(filter(None, causes)), ""
    try:
        snapshot = start.store.get(start.snapshot_id)
        if snapshot.image_id != stage.image.id:
            raise SnapshotError("the task's image was rebuilt after the snapshot was taken")
        here = this_machine(stage.params.environment_type)
        if there := snapshot.machine:
            if why := there.why_not_on(here):
                raise SnapshotError(why)
            note = "" if there.kernel == here.kernel else f" (taken on Linux {there.kernel}, and this is {here.kernel})"
        if any(name in known for name in snapshot.capture.blobs) or (note and note in known):
            return None
        copy = partial(Sandbox.copy, stage, snapshot.capture, start.store.blobs, snapshot.shell_state)
        with suppress(SnapshotError):  # The cause may pass, as when Podman's service dies, and a replay is worse.
            return await copy()
        return await copy()
    except SnapshotError as error:
        if len(set(causes)) < 3:
            causes.append(f"{error}{note}")
        return None


async def _play_from(
    episode: Episode, first: int, marks: Mapping[int, Mark], method: RestoreMethod, shortcuts: Shortcuts | None
) -> str | None:
    """Returns how the first step that differed from its record did."""
    divergence, since = None, time.monotonic()
    for step in range(first, len(episode.turns)):
        differs = await play_again(episode, step, episode.turns[step])
        divergence = divergence or differs
        here = marks[step + 1].fingerprint if step + 1 in marks else None
        if shortcuts and not divergence and shortcuts.pays(episode, here, time.monotonic() - since):
            if (await judge(episode.sandbox, here))[0]:
                await shortcuts.leave(episode, step + 1, here, method)
            since = time.monotonic()
    return divergence
