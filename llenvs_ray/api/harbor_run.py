"""The engine's runtimes as environments of Harbor's own, for `harbor run --env llenvs_ray:PodmanEnvironment`."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

from harbor.environments.capabilities import EnvironmentResourceCapabilities

from llenvs_ray.api.holding import shared_runtime
from llenvs_ray.core.params import EnvParams
from llenvs_ray.env.harbor_view import SandboxEnvironment
from llenvs_ray.sandbox.prepared_task import prepare_task
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.task import bare_environment


class _OwnEnvironment(SandboxEnvironment):
    runtime: ClassVar[str]

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._held = ExitStack()
        if self._host_mounts:
            raise ValueError(f"{type(self).__name__} mounts nothing of the host's.")

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    async def start(self, force_build: bool) -> None:
        """An image is named by its content, so `force_build` has nothing to mend."""
        settings = {
            "network_mode": self._network_policy.network_mode,
            "cpus": self._effective_cpus,
            "memory_mb": self._effective_memory_mb,
            "healthcheck": None,  # Harbor runs it.
        }
        config = self.task_env_config.model_copy(update=settings)
        task = bare_environment(self.environment_name, self.environment_dir, config)
        if refusal := task.refusal(own_runtime=True):
            raise refusal
        task, params = (
            replace(task, holds_tests=not self._enable_environment_dir_upload),
            EnvParams(environment_type=self.runtime),
        )
        runtime = self._held.enter_context(shared_runtime(params))
        self.sandbox = await Sandbox.start(await prepare_task(runtime, task, params))

    async def stop(self, delete: bool) -> None:
        """The container goes in any case, because it lives no longer than this process."""
        await super().stop(delete)
        try:
            if hasattr(self, "sandbox"):
                await self.sandbox.close()
                del self.sandbox
        finally:
            await asyncio.to_thread(self._held.close)


class PodmanEnvironment(_OwnEnvironment):
    runtime = "podman"


class GvisorEnvironment(_OwnEnvironment):
    runtime = "gvisor"
