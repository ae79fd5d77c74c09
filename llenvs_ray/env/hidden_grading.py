"""Finds a place to run the tests in mid-episode where the policy cannot see them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from llenvs_ray.core.errors import ExposureError, SnapshotError, StartError, VerifierError
from llenvs_ray.core.files import script_text
from llenvs_ray.core.records import GradedOn
from llenvs_ray.restore.clone import temporary_clone
from llenvs_ray.restore.probe import probe
from llenvs_ray.sandbox.channel import ChannelClosedError
from llenvs_ray.sandbox.sandbox import Sandbox


@asynccontextmanager
async def hidden_from_policy(sandbox: Sandbox) -> AsyncIterator[tuple[Sandbox, GradedOn]]:
    """Yield a faithful copy. Failing that, yield the container itself with the policy's processes frozen.

    Servers that the tests may need to call keep running, if the verifier can be isolated from them.
    """
    if copy := await _faithful_copy(sandbox):
        try:
            copy.own_tests_record = sandbox.own_tests_record
            yield copy, "copy"
        finally:
            await copy.close()
        return
    channel = sandbox.channel
    await _run_freezer(sandbox, "freeze")
    failure = None
    try:
        yield sandbox, "frozen"
    except VerifierError as error:  # Any other error ends the episode, so nothing would need to be thawed.
        failure = error
    if sandbox.channel is not channel:
        raise ExposureError("The tests killed the engine's process, and cannot be cleared away.")
    await _run_freezer(sandbox, "thaw")
    if failure:
        raise failure


async def _faithful_copy(sandbox: Sandbox) -> Sandbox | None:
    probed = await probe(sandbox)
    for memory, loss in ((False, probed.beyond_files), (True, probed.beyond_memory)):
        if not (loss or sandbox.prepared.why_no_snapshot(memory=memory)):
            with suppress(SnapshotError, StartError):
                return await temporary_clone(sandbox, probed, memory=memory)
    return None


async def _run_freezer(sandbox: Sandbox, function: str) -> None:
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
