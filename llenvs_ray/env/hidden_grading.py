"""A place to run the tests of an episode that goes on, where its policy cannot see them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from llenvs_ray.core.errors import ExposureError, MachineError, SnapshotError, StartError, VerifierError
from llenvs_ray.core.files import script_text
from llenvs_ray.core.records import GradedOn
from llenvs_ray.restore.probe import probe
from llenvs_ray.restore.snapshotter import Snapshotter
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.sandbox.channel import ChannelClosedError
from llenvs_ray.sandbox.original_tests import share_original_tests
from llenvs_ray.sandbox.sandbox import Sandbox


@asynccontextmanager
async def hidden_from_policy(sandbox: Sandbox) -> AsyncIterator[tuple[Sandbox, GradedOn]]:
    """A faithful copy, or else the container itself with the policy's processes stopped, other than its servers."""
    if copy := await _faithful_copy(sandbox):
        try:
            share_original_tests(sandbox.scratch, copy.scratch)
            yield copy, "copy"
        finally:
            await copy.close()
        return
    channel = sandbox.channel
    await _ask(sandbox, "freeze")
    failure = None
    try:
        yield sandbox, "frozen"
    except VerifierError as error:  # After any other, the episode is over and nothing needs to go on.
        failure = error
    if sandbox.channel is not channel:
        raise ExposureError("The tests killed the engine's process, and cannot be cleared away.")
    await _ask(sandbox, "thaw")
    if failure:
        raise failure


async def _faithful_copy(sandbox: Sandbox) -> Sandbox | None:
    found, store = await probe(sandbox), SnapshotStore(sandbox.scratch, borrows=True)
    for memory, loss in ((False, found.beyond_files), (True, found.beyond_memory)):
        if loss or sandbox.prepared.why_no_snapshot(memory=memory):
            continue
        with suppress(SnapshotError, StartError):
            try:
                sandbox.scratch.mkdir(exist_ok=True)
                snapshot = store.get((await Snapshotter(sandbox).take(store, found, memory=memory))[0])
            except OSError as error:
                raise MachineError(f"Cannot copy a container for grading: {error}.") from error
            try:
                return await Sandbox.copy(sandbox.prepared, snapshot.capture, store.blobs, snapshot.shell_state)
            finally:
                for name in set(snapshot.capture.blobs) - set("+".join(snapshot.capture.layers).split("+")):
                    store.blobs.remove(name)  # Later snapshots stand on the layers, but not on the dump.
    return None


async def _ask(sandbox: Sandbox, function: str) -> None:
    script = script_text("llenvs_ray.sandbox", "freeze.sh")
    spares_servers = "yes" if await sandbox.container.namespace_target() else ""
    try:
        status, problem = await sandbox.channel.call("script", script, function, spares_servers)
    except ChannelClosedError as error:
        await sandbox.reconnect()  # Raises if the container was taken away, which earns a retry.
        status, problem = 1, str(error).encode()
    if status:
        cause = problem.decode(errors="replace").strip().rstrip(".")[-500:]
        raise ExposureError(f"The container of {sandbox.prepared.task.key.name} cannot be copied, and {cause}.")
