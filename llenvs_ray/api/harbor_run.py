"""The engine's runtimes as environments of Harbor's own, for `harbor run --env llenvs_ray:PodmanEnvironment`."""

import asyncio
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from typing import Any, ClassVar

from harbor.environments.capabilities import EnvironmentResourceCapabilities

from llenvs_ray.api.sharing import shared_runtime
from llenvs_ray.core.params import EnvParams
from llenvs_ray.env.harbor.channel_access import ChannelAccess
from llenvs_ray.env.harbor.environment import SandboxEnvironment
from llenvs_ray.sandbox.prepared_task import prepare_task
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.task import bare_environment


class _StandaloneEnvironment(SandboxEnvironment):
    """Starts and closes a sandbox of its own, because under `harbor run` there is no engine to do so."""

    runtime: ClassVar[str]

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._cleanup = AsyncExitStack()
        if self.wants_host_mounts:
            raise ValueError(f"{type(self).__name__} mounts nothing of the host's.")

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    async def start(self, force_build: bool) -> None:
        """`force_build` is ignored: an image is named by its content, so it cannot be out of date."""
        settings = {
            **self.resource_limits,
            "network_mode": self.network_policy.network_mode,
            "healthcheck": None,  # Harbor runs the health check itself.
        }
        config = self.task_env_config.model_copy(update=settings)
        task = bare_environment(self.environment_name, self.environment_dir, config)
        if refusal := task.refusal(own_runtime=True):
            raise refusal
        task = replace(task, has_bundled_tests=not self.uploads_environment_dir)
        params, runtime_cleanup = EnvParams(environment_type=self.runtime), ExitStack()
        runtime = runtime_cleanup.enter_context(shared_runtime(params))
        self._cleanup.push_async_callback(asyncio.to_thread, runtime_cleanup.close)
        sandbox = await Sandbox.start(await prepare_task(runtime, task, params))
        self._cleanup.push_async_callback(sandbox.close)
        self.access = access = ChannelAccess(sandbox)
        self._cleanup.callback(access.close_extra_channels)

    async def stop(self, delete: bool) -> None:
        """The container is removed whatever `delete` says, because it cannot outlive this process."""
        await self._cleanup.aclose()


class PodmanEnvironment(_StandaloneEnvironment):
    runtime = "podman"


class GvisorEnvironment(_StandaloneEnvironment):
    runtime = "gvisor"
