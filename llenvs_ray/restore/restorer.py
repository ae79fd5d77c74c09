"""Brings a new container to a saved state, and records the way that it really took."""

import math
from collections.abc import Sequence

from llenvs_ray.core.errors import ContainerDestroyedError, RestoreError, SnapshotError
from llenvs_ray.core.records import Mark, Restore, Turn
from llenvs_ray.env.episode import Episode
from llenvs_ray.shell.sandbox import Sandbox
from llenvs_ray.shell.stage import Stage
from llenvs_ray.snapshots.store import SnapshotStore


async def restore(stage: Stage, mark: Mark, prefix: Sequence[Turn], store: SnapshotStore | None) -> Episode:
    """A snapshot that cannot be used falls back to replay, with the cause as the reason."""
    if not (mark.snapshot_id and store):
        return await replay(stage, prefix, mark.restore.reason)
    try:
        snapshot = store.get(mark.snapshot_id)
        if snapshot.image_id != stage.image.id:
            raise SnapshotError("the task's image was rebuilt after the snapshot was taken")
        episode = Episode(await Sandbox.copy(stage, snapshot.capture, store.blobs, snapshot.shell_state), prefix)
    except SnapshotError as error:
        return await replay(stage, prefix, str(error))
    episode.restored = mark.restore
    return episode


async def replay(stage: Stage, prefix: Sequence[Turn], reason: str | None = None) -> Episode:
    episode = Episode(await Sandbox.start(stage), prefix)
    try:
        with episode.paused():
            divergence = await _play_again(episode, prefix)
    except BaseException:
        await episode.sandbox.close()
        raise
    # Equal exit codes do not prove equal files, so a replay is unchecked at best.
    episode.restored = Restore("replay", False if divergence else None, divergence or reason)
    return episode


async def _play_again(episode: Episode, prefix: Sequence[Turn]) -> str | None:
    """Describe the first step that ends differently."""
    divergence = None
    for step, turn in enumerate(prefix):
        try:
            again, _ = await episode.mode.play(turn, math.inf)
        except ContainerDestroyedError as error:
            raise RestoreError(f"The replay of step {step} destroyed the container: {error}.") from error
        if _ending(again) != _ending(turn) and not divergence:
            divergence = f"step {step} ended with {_ending(again)} in the replay, not {_ending(turn)}"
    return divergence


def _ending(turn: Turn) -> str:
    codes = [result.exit_code for result in turn.tool_results if result.status != "invalid"] or [turn.exit_code]
    return " and ".join("a timeout" if code is None else f"exit code {code}" for code in codes)
