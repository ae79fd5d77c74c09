"""A view of a container as the environment that a Harbor verifier expects."""

import asyncio
import re
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path, PurePosixPath

from harbor.environments.base import ExecResult
from harbor.models.task.config import TaskOS, VerifierConfig
from harbor.models.trial.paths import TrialPaths

from llenvs_ray.core.errors import MachineError
from llenvs_ray.core.files import tar_of
from llenvs_ray.env.views import View
from llenvs_ray.runtimes.isolation.settings import LOGS, TESTS
from llenvs_ray.sandbox.output import MAX_CHARS
from llenvs_ray.sandbox.prepared_task import PreparedTask

_MAX_REWARD_BYTES = 2**20
# Harbor's verifier prepares with these two commands. They are done without the container's `rm` and `chmod`.
_REMOVE_REWARDS = f"rm -f -- {LOGS}/reward.txt {LOGS}/reward.json"
_MAKE_EXECUTABLE = re.compile(rf"chmod \+x ({TESTS}/[\w./-]+)")


class Bridge:
    os = TaskOS.LINUX

    def __init__(self, prepared: PreparedTask, view: View, config: VerifierConfig, held: ExitStack) -> None:
        """What it keeps on this machine goes when `held` closes."""
        self._stage, self._view, self._config, self._held = prepared, view, config, held
        self._has_run = False
        self.was_killed = False
        """Whether the last command ended by SIGKILL, as it does when the container is stopped."""

    @cached_property
    def trial_paths(self) -> TrialPaths:
        paths = TrialPaths(Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="llenvs-ray.grade."))))
        paths.verifier_dir.mkdir()
        return paths

    def is_path_mounted(self, *_: object) -> bool:
        return False

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: float | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Both streams are in `stdout`."""
        if not self._has_run and user == "root":
            if script := _MAKE_EXECUTABLE.fullmatch(command):
                await self._view.make_executable(script[1])
            if script or command == _REMOVE_REWARDS:  # The folder of the rewards starts empty.
                return ExecResult(stdout="", return_code=0)
        config, self._has_run = self._config, True
        exec_context = self._stage.exec_context(config.user if user is None else user)
        timeout = min(timeout_sec or config.timeout_sec, config.timeout_sec)
        status, output = await self._view.execute(
            ["bash", "-c", command],
            timeout=timeout,
            user=exec_context.user,
            cwd=cwd or exec_context.cwd,
            env=exec_context.env | (env or {}),
        )
        if status is None:
            raise TimeoutError
        self.was_killed = status == 137
        return ExecResult(stdout=output, return_code=status)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._upload({path.name: path for path in Path(source_dir).iterdir()}, target_dir)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        target = PurePosixPath(target_path)
        await self._upload({target.name: Path(source_path).resolve(strict=True)}, str(target.parent))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        content = await self._view.read(source_path, MAX_CHARS + 1)
        if content is None or len(content) > MAX_CHARS:
            raise OSError(f"{source_path} is not a regular file of {MAX_CHARS} bytes at most")
        Path(target_path).write_bytes(content)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        """Only the rewards' bytes come out, so no name or link of the container's reaches this machine's files."""
        for name in ("reward.json", "reward.txt"):
            if (content := await self._view.read(f"{source_dir}/{name}", _MAX_REWARD_BYTES)) is not None:
                Path(target_dir, name).write_bytes(content)
                return

    async def _upload(self, entries: dict[str, Path], target: str) -> None:
        try:
            archive = await asyncio.to_thread(tar_of, entries, self._stage.runtime.scratch)
        except OSError as error:
            raise MachineError(f"Cannot pack the tests of {self._stage.task.key.name}: {error}.") from error
        with archive:
            await self._view.unpack(archive, target)
