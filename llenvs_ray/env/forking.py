"""Live copies of a running episode."""

import asyncio

from llenvs_ray.core.concurrency import gather_or_cancel
from llenvs_ray.core.states import SavedState
from llenvs_ray.env.episode import Episode
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.sandbox.sandbox import Sandbox


async def snapshot_episode(episode: Episode, durable: SnapshotStore | None) -> tuple[SavedState, SnapshotStore]:
    """Save the episode's present state as `auto` would, and return it with the store that has its snapshot.

    Without a `durable` store, the snapshot goes to the container's scratch folder, in place of the one before it.
    """
    store = durable or _scratch_store(episode.sandbox)
    checkpoint = await episode.checkpoint(store, "auto")
    if not durable and checkpoint.snapshot_id and checkpoint.is_snapshot:
        record = episode.sandbox.own_tests_record  # It lies in the same folder, and the grading needs it.
        store.blobs.keep_only([*store.blobs_of(checkpoint.snapshot_id), *([record.name] if record else [])])
    return SavedState.after_turns(episode.sandbox.prepared.task.key, episode.turns, checkpoint), store


async def fork(episode: Episode, state: SavedState, store: SnapshotStore, count: int) -> list[Episode]:
    """Start `count` copies of what `snapshot_episode` returned, or none. Each inherits the episode's remaining time."""
    copies: list[Episode] = []

    async def start_copy() -> None:
        copies.append(copy := await Episode.restore(episode.sandbox.prepared, state, store))
        if state.checkpoint.snapshot_id and store.blobs.folder == episode.sandbox.scratch:
            # With hard links of its own, a copy outlives the original, and a layer is freed with its last user.
            own = _scratch_store(copy.sandbox)
            own.link(state.checkpoint.snapshot_id, store)
            copy.sandbox.stores = {own.blobs}

    try:
        with episode.clock.paused():
            await gather_or_cancel(start_copy() for _ in range(count))
    except BaseException:
        await asyncio.gather(*(copy.sandbox.close() for copy in copies))
        raise
    for copy in copies:
        copy.inherit_budget(episode)
    return copies


def _scratch_store(sandbox: Sandbox) -> SnapshotStore:
    sandbox.scratch.mkdir(exist_ok=True)
    return SnapshotStore(sandbox.scratch)
