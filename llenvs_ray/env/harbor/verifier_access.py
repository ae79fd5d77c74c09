"""A verifier's restricted access to a container in which a policy has acted, and which therefore cannot be trusted."""

import asyncio
from pathlib import Path, PurePosixPath

from harbor.environments.base import ExecResult
from harbor.models.task.config import VerifierConfig

from llenvs_ray.core.errors import MachineError
from llenvs_ray.core.files import tar_of
from llenvs_ray.env.harbor.verifier_view import VerifierView
from llenvs_ray.sandbox.output import KILLED_STATUS, MAX_CHARS
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.tasks.harbor_internals import MAKE_EXECUTABLE_COMMAND, REMOVE_REWARDS_COMMAND, is_transfer_archive

_MAX_REWARD_BYTES = 2**20


class VerifierAccess:
    def __init__(self, prepared: PreparedTask, view: VerifierView, config: VerifierConfig) -> None:
        self._prepared, self._view, self._config = prepared, view, config
        self._has_run = False
        self.was_killed = False
        """Whether SIGKILL ended the last command, as it does when the container is stopped."""

    async def run(
        self, command: str, *, user: str | int | None, cwd: str | None, env: dict[str, str], timeout: float | None
    ) -> ExecResult:
        """Raises `TimeoutError` after `timeout`, or after the task's verifier timeout if that is shorter."""
        if not self._has_run and user == "root" and await self._emulate_preparation(command):
            return ExecResult(stdout="", return_code=0)
        config, self._has_run = self._config, True
        context = self._prepared.exec_context(config.user if user is None else user)
        status, output = await self._view.execute(
            ["bash", "-c", command],
            timeout=min(timeout or config.timeout_sec, config.timeout_sec),
            user=context.user,
            cwd=cwd or context.cwd,
            env=context.env | env,
        )
        if status is None:
            raise TimeoutError
        self.was_killed = status == KILLED_STATUS
        return ExecResult(stdout=output, return_code=status)

    async def upload(self, source: Path, target: str) -> None:
        if source.is_dir():
            entries, folder = {path.name: path for path in source.iterdir()}, target
        else:
            entries = {PurePosixPath(target).name: source.resolve(strict=True)}
            folder = str(PurePosixPath(target).parent)
        try:
            archive = await asyncio.to_thread(tar_of, entries, self._prepared.runtime.scratch)
        except OSError as error:
            raise MachineError(f"Cannot pack the tests of {self._prepared.task.key.name}: {error}.") from error
        with archive:
            await self._view.unpack(archive, folder)

    async def download_file(self, source: str, target: Path) -> None:
        if is_transfer_archive(source):  # Harbor's filtered downloads would get around `download_dir` this way.
            raise OSError("a verifier can download single files and its reward, but no directory")
        content = await self._view.read(source, MAX_CHARS + 1)
        if content is None or len(content) > MAX_CHARS:
            raise OSError(f"{source} is not a regular file of {MAX_CHARS} bytes at most")
        target.write_bytes(content)

    async def download_dir(self, source: str, target: Path) -> None:
        """Copy only the bytes of the reward file, so that no file name or link from the container reaches the host."""
        for name in ("reward.json", "reward.txt"):
            if (content := await self._view.read(f"{source}/{name}", _MAX_REWARD_BYTES)) is not None:
                (target / name).write_bytes(content)
                return

    async def _emulate_preparation(self, command: str) -> bool:
        """Do what Harbor's verifier does before the tests without `rm` and `chmod`, which the policy could replace.

        Returns False for any other command.
        """
        if match := MAKE_EXECUTABLE_COMMAND.fullmatch(command):
            await self._view.make_executable(match["script"])
            return True
        return command == REMOVE_REWARDS_COMMAND  # The view's reward folder starts empty, so nothing needs removing.
