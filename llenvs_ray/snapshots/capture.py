"""Taking a snapshot of a sandbox, which goes on running as it was."""

import asyncio

from llenvs_ray.shell.sandbox import Sandbox
from llenvs_ray.snapshots.store import Snapshot, SnapshotStore


async def take_snapshot(sandbox: Sandbox, store: SnapshotStore, *, memory: bool, idle: bool) -> str:
    """Return the id of a durable snapshot, or raise `SnapshotError`."""
    shell_state = None if memory else await sandbox.shell.state()
    capture = await sandbox.container.capture(store.blobs, memory=memory, idle=idle)
    sandbox.stores.add(store.blobs)
    for layer in capture.layers if len(sandbox.stores) > 1 else ():
        await asyncio.to_thread(store.blobs.adopt, layer, sandbox.stores)
    return await asyncio.to_thread(store.put, Snapshot(sandbox.stage.image.id, capture, shell_state))
