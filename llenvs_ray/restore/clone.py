"""Starts a copy of a container from a snapshot. Restores, forks, hidden grading and validation all do it here."""

from contextlib import suppress

from llenvs_ray.core.errors import MachineError, SnapshotError
from llenvs_ray.restore.machine import this_machine
from llenvs_ray.restore.probe import Probe
from llenvs_ray.restore.snapshotter import Snapshotter
from llenvs_ray.restore.store import Snapshot, SnapshotStore
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.sandbox.sandbox import Sandbox


async def clone(prepared: PreparedTask, store: SnapshotStore, snapshot_id: str) -> Sandbox:
    """Start a new sandbox in the state of a snapshot. Raises `SnapshotError` if the snapshot cannot be used here."""
    snapshot = store.get(snapshot_id)
    if snapshot.image_id != prepared.image.id:
        raise SnapshotError("the task's image was rebuilt after the snapshot was taken")
    recorded = {each.name: each.image_id for each in project.sidecars} if (project := snapshot.capture.project) else {}
    if rebuilt := recorded.items() ^ {name: image.id for name, image in prepared.sidecars.items()}.items():
        raise SnapshotError(f"the image of service {min(rebuilt)[0]} was rebuilt after the snapshot was taken")
    if snapshot.machine and (why := snapshot.machine.why_not_on(this_machine(prepared.params.environment_type))):
        raise SnapshotError(why)
    # One more try is cheaper than a replay, and the cause may pass, as when Podman's service is restarted.
    with suppress(SnapshotError):
        return await Sandbox.copy(prepared, snapshot.capture, store.blobs, snapshot.shell_state)
    try:
        return await Sandbox.copy(prepared, snapshot.capture, store.blobs, snapshot.shell_state)
    except SnapshotError as error:
        if remark := kernel_mismatch(prepared, snapshot):  # The other kernel may be the cause, so this is no refusal.
            raise SnapshotError(f"{error}{remark}") from error
        raise


def kernel_mismatch(prepared: PreparedTask, snapshot: Snapshot) -> str:
    """Return a remark for an error message if the snapshot's processes were dumped under another kernel."""
    there, here = snapshot.machine, this_machine(prepared.params.environment_type)
    return (
        f" (taken on Linux {there.kernel}, and this is {here.kernel})" if there and there.kernel != here.kernel else ""
    )


async def temporary_clone(sandbox: Sandbox, probed: Probe, *, memory: bool) -> Sandbox:
    """Snapshot a running sandbox and clone it. The snapshot is in the sandbox's scratch folder, and goes with it."""
    store = SnapshotStore(sandbox.scratch, borrows=True)
    try:
        sandbox.scratch.mkdir(exist_ok=True)
        snapshot_id, _ = await Snapshotter(sandbox).take(store, probed, memory=memory)
    except OSError as error:
        raise MachineError(f"Cannot store a snapshot in {sandbox.scratch}: {error}.") from error
    dumps = store.get(snapshot_id).capture.dump_blobs
    try:
        return await clone(sandbox.prepared, store, snapshot_id)
    finally:
        for name in dumps:  # Later snapshots build on the layers, but not on a dump.
            store.blobs.remove(name)
