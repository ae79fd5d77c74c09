"""Brings a new container to a saved state, and reports the way that it really took."""

from collections.abc import Sequence

from llenvs_ray.core.errors import ContainerDestroyedError, RestoreError, SnapshotError
from llenvs_ray.core.records import Restore, SavedState, Turn
from llenvs_ray.env.episode import Episode
from llenvs_ray.shell.sandbox import Sandbox, Stage
from llenvs_ray.snapshots.store import SnapshotStore


async def restore(
    stage: Stage, state: SavedState, prefix: Sequence[Turn], store: SnapshotStore
) -> tuple[Episode, Restore]:
    """A snapshot that cannot be used falls back to replay, with the cause as the reason."""
    reason = state.restore.reason
    if state.snapshot_id:
        try:
            snapshot = store.get(state.snapshot_id)
            if snapshot.image_id != stage.image.id:
                raise SnapshotError("the task's image was rebuilt after the snapshot was taken")
            sandbox = await Sandbox.copy(stage, snapshot.capture, store.blobs, snapshot.shell_state)
            return Episode(sandbox, prefix), state.restore
        except SnapshotError as error:
            reason = str(error)
    episode = Episode(await Sandbox.start(stage), prefix)
    try:
        divergence = await _replay(episode, prefix)
    except BaseException:
        await episode.sandbox.close()
        raise
    # Equal exit codes do not prove equal files, so a replay is unchecked at best.
    return episode, Restore("replay", False if divergence else None, divergence or reason)


async def _replay(episode: Episode, prefix: Sequence[Turn]) -> str | None:
    """Run the prefix again, and describe the first step that ends differently."""
    divergence = None
    for step, turn in enumerate(prefix):
        try:
            _, exit_code = await episode.run(turn.action)
        except ContainerDestroyedError as error:
            raise RestoreError(f"The replay of step {step} destroyed the container: {error}.") from error
        if exit_code != turn.exit_code and not divergence:
            divergence = f"step {step} ended with {_ending(exit_code)} in the replay, not {_ending(turn.exit_code)}"
    return divergence


def _ending(exit_code: int | None) -> str:
    return "a timeout" if exit_code is None else f"exit code {exit_code}"
