"""Live copies of a running episode."""

import asyncio

from llenvs_ray.env.episode import Episode
from llenvs_ray.restore.restoring import restore
from llenvs_ray.restore.saving import save
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.sandbox.sandbox import Sandbox


async def fork(episode: Episode, count: int, durable: SnapshotStore | None) -> list[Episode]:
    """All the copies or none.

    Without a `durable` store, the snapshot goes to the container's own scratch folder, and each copy takes hard links
    to its files. So a layer is freed with the last container that stands on it.
    """
    store, copies = durable or _own_store(episode.sandbox), list[Episode]()
    checkpoint = await save(episode, store, "auto" if count else "replay")
    needed = store.blobs_of(checkpoint.snapshot_id) if checkpoint.snapshot_id and not durable else []
    if needed and checkpoint.is_snapshot:
        store.blobs.keep_only(needed)

    async def copy() -> None:
        copies.append(made := await restore(episode.sandbox.prepared, checkpoint, episode.turns, store))
        if needed:
            made.sandbox.stores = {own := _own_store(made.sandbox).blobs}
            for name in needed:
                own.link(name, store.blobs)

    try:
        with episode.clock.paused():
            async with asyncio.TaskGroup() as group:
                for _ in range(count):
                    group.create_task(copy())
    except BaseException as error:
        await asyncio.gather(*(made.sandbox.close() for made in copies))
        raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None
    for made in copies:
        made.inherit_budget(episode)
    return copies


def _own_store(sandbox: Sandbox) -> SnapshotStore:
    sandbox.scratch.mkdir(exist_ok=True)
    return SnapshotStore(sandbox.scratch)
