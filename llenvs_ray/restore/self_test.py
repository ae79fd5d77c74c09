"""Proves that snapshots work on this machine. CRIU can pass its own check and still fail on a real container."""

import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from harbor.models.task.config import EnvironmentConfig, NetworkMode

from llenvs_ray.core.errors import RolloutError
from llenvs_ray.core.params import EnvParams
from llenvs_ray.restore.clone import temporary_clone
from llenvs_ray.restore.probe import probe
from llenvs_ray.runtimes.base import Image, Runtime
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.task import bare_environment


async def why_no_snapshot(runtime: Runtime, image: Image, *, memory: bool) -> str | None:
    """Clone an idle container of the image, and return why that failed, or None."""
    if obstacle := runtime.why_no_memory if memory else runtime.why_no_layers:
        return obstacle
    marker = "/dev/marker" if memory else "/marker"  # Only an exact snapshot keeps what is in /dev.
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llenvs-ray.self-test.")))
        config = EnvironmentConfig(docker_image=image.id, network_mode=NetworkMode.NO_NETWORK)
        idle_image = replace(image, entrypoint=(), healthcheck=None)
        prepared = PreparedTask(runtime, bare_environment("self-test", folder, config), idle_image, EnvParams())
        try:
            stack.push_async_callback((original := await Sandbox.start(prepared)).close)
            await original.channel.call("write", marker, "kept")
            copy = await temporary_clone(original, await probe(original), memory=memory)
            stack.push_async_callback(copy.close)
            _, content = await copy.channel.call("fetch", marker, "4")
        except RolloutError as error:
            return str(error)
    return None if content == b"kept" else "the copy lost a file"
