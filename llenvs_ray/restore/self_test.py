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


async def why_no_snapshot(
    runtime: Runtime, image: Image, *, memory: bool, like: PreparedTask | None = None
) -> str | None:
    """Clone an idle container of the image, and return why that failed, or None.

    The container has no network and no limits, unless it is to be `like` those of a task.
    """
    if obstacle := runtime.why_no_memory if memory else runtime.why_no_layers:
        return obstacle
    marker = "/dev/marker" if memory else "/marker"  # Only an exact snapshot keeps what is in /dev.
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llenvs-ray.self-test.")))
        config = EnvironmentConfig(docker_image=image.id, network_mode=NetworkMode.NO_NETWORK)
        if like:
            network = NetworkMode.PUBLIC if like.task.network else NetworkMode.NO_NETWORK
            config = config.model_copy(update={"network_mode": network, "memory_mb": like.task.memory_mb})
        idle_image = replace(image, entrypoint=(), healthcheck=None, user="")
        params = like.params.model_copy(update={"text_exec_mode": "independent_exec"}) if like else EnvParams()
        prepared = PreparedTask(runtime, bare_environment("self-test", folder, config), idle_image, params)
        try:
            stack.push_async_callback((original := await Sandbox.start(prepared)).close)
            await original.channel.call("write", marker, "kept")
            copy = await temporary_clone(original, await probe(original), memory=memory)
            stack.push_async_callback(copy.close)
            _, content = await copy.channel.call("fetch", marker, "4")
        except RolloutError as error:
            return str(error)
    return None if content == b"kept" else "the copy lost a file"
