"""The engine's implementation of Harbor's `BaseEnvironment`, and the access to a container that it is built on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, Self

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths

from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.harbor_internals import EnvironmentInternals


class ContainerAccess(Protocol):
    """What Harbor may do in a container. An agent gets `ChannelAccess`, and a verifier gets `VerifierAccess`."""

    async def run(
        self, command: str, *, user: str | int | None, cwd: str | None, env: dict[str, str], timeout: float | None
    ) -> ExecResult:
        """Run a bash command. As under Docker, the result's `stdout` holds both output streams."""

    async def upload(self, source: Path, target: str) -> None:
        """Copy a file, or the content of a directory, into the container."""

    async def download_file(self, source: str, target: Path) -> None: ...

    async def download_dir(self, source: str, target: Path) -> None: ...


class SandboxEnvironment(EnvironmentInternals, BaseEnvironment):
    access: ContainerAccess

    @classmethod
    def for_sandbox(cls, sandbox: Sandbox, access: ContainerAccess, make_trial_paths: Callable[[], TrialPaths]) -> Self:
        """Present a running sandbox, which the caller still has to close.

        Harbor's constructor needs a trial folder, makes a logger and validates its settings. A `verify_factory` may
        use none of that, so the constructor only runs when one of its attributes is first read.
        """
        environment = cls.__new__(cls)
        environment.access = access
        vars(environment)["_deferred"] = sandbox, make_trial_paths
        return environment

    def __getattr__(self, name: str) -> Any:
        """Run the constructor that `for_sandbox` deferred. Attributes that were assigned meanwhile are kept."""
        if deferred := vars(self).pop("_deferred", None):
            sandbox, make_trial_paths = deferred
            task, assigned = sandbox.prepared.task.harbor, dict(vars(self))
            # The container already has the task's variables and limits, so Harbor is not told of them.
            config = EnvironmentConfig(workdir=task.config.environment.workdir)
            super().__init__(task.paths.environment_dir, task.name, sandbox.scratch.name, make_trial_paths(), config)
            vars(self).update(assigned)
        return object.__getattribute__(self, name)

    @staticmethod
    def type() -> str:
        return "llenvs-ray"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(disable_internet=True)

    async def start(self, force_build: bool) -> None:
        """The sandbox is already running."""

    async def stop(self, delete: bool) -> None:
        """Whoever started the sandbox closes it."""

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: float | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self.default_user if user is None else user
        return await self.access.run(command, user=user, cwd=cwd, env=self.exec_variables(env), timeout=timeout_sec)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.access.upload(Path(source_path), str(target_path))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.access.upload(Path(source_dir), str(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.access.download_file(str(source_path), Path(target_path))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.access.download_dir(str(source_dir), Path(target_dir))
