"""Proof that snapshots work here. A CRIU can pass its own check and still fail on a real container."""

import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import RolloutError
from llenvs_ray.runtimes.base import ContainerSpec, Image, Runtime
from llenvs_ray.sandbox.channel import Channel
from llenvs_ray.sandbox.prepared_task import IDLE


async def why_no_snapshot(runtime: Runtime, image: Image, *, memory: bool) -> str | None:
    """Copy a real container, and return why that failed, or None."""
    if obstacle := runtime.why_no_memory if memory else runtime.why_no_layers:
        return obstacle
    spec = ContainerSpec(image, IDLE)
    witness = "/dev/witness" if memory else "/witness"  # Only a dump keeps what is in /dev.
    async with AsyncExitStack() as stack:
        blobs = BlobStore(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llenvs-ray.trial."))))
        try:
            original = await runtime.start(spec)
            stack.push_async_callback(original.remove)
            stack.callback((channel := await Channel.open(original)).close)
            await channel.call("write", witness, "kept")
            copy = await runtime.start(spec, (await original.capture(blobs, memory=memory, idle=True), blobs))
            stack.push_async_callback(copy.remove)
            stack.callback((channel := await Channel.open(copy)).close)
            _, content = await channel.call("fetch", witness, "4")
        except RolloutError as error:
            return str(error)
    return None if content == b"kept" else "the copy lost a file"
