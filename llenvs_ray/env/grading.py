"""Grading by Harbor's own `Verifier`, over the held channel. A verifier that gives no reward is an error, never a 0."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from harbor.environments.base import ExecResult
from harbor.models.task.config import TaskOS
from harbor.models.trial.paths import TrialPaths
from harbor.utils.env import is_sensitive_env_key, resolve_env_vars
from harbor.verifier.verifier import RewardFileNotFoundError, Verifier

from llenvs_ray.core.errors import ContainerDestroyedError, LlenvsError, VerifierError
from llenvs_ray.shell.channel import ChannelClosedError
from llenvs_ray.shell.sandbox import Sandbox

MAX_OUTPUT_BYTES = 20_000
"""Of the verifier's output, this much of the end is stored."""
_MAX_REWARD_BYTES = 2**20
_LOGS = "/logs/verifier"
_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Grade:
    reward: float
    rewards: dict[str, float] | None = None
    output: str | None = None


class _Bridge:
    """The part of Harbor's environment interface that its verifier uses."""

    os = TaskOS.LINUX

    def __init__(self, sandbox: Sandbox) -> None:
        self._stage, self._channel = sandbox.stage, sandbox.channel

    def is_path_mounted(self, *_: object) -> bool:
        return False

    async def exec(self, command: str, env: dict[str, str] | None = None, user: str | None = None) -> ExecResult:
        config = self._stage.task.harbor.config.verifier
        seat = self._stage.seat(user or config.user)
        status, output = await self._channel.execute(
            ["bash", "-c", command],
            timeout=config.timeout_sec,
            user=seat.user,
            cwd=seat.cwd,
            env=seat.env | (env or {}),
        )
        if status is None:
            raise TimeoutError(f"it ran for over {config.timeout_sec:g} s, the task's [verifier] timeout_sec")
        return ExecResult(stdout=output.text(1000), return_code=status)

    async def upload_dir(self, source_dir: Path, target_dir: str) -> None:
        status, problem = await self._channel.upload(source_dir, target_dir)
        if status:
            raise OSError(problem.decode(errors="replace").strip())

    async def download_dir(self, source_dir: str, target_dir: Path) -> None:
        """Only the rewards' bytes come out, so no name or link of the container's reaches this machine's files."""
        for name in ("reward.json", "reward.txt"):
            status, content = await self._channel.call("fetch", f"{source_dir}/{name}", str(_MAX_REWARD_BYTES))
            if status == 0:
                (target_dir / name).write_bytes(content)
                return


async def grade(sandbox: Sandbox) -> Grade:
    task = sandbox.stage.task.harbor
    try:
        rewards, problem = await _verify(sandbox)
        _, tail = await sandbox.channel.call("fetch", f"{_LOGS}/test-stdout.txt", str(-MAX_OUTPUT_BYTES))
    except ChannelClosedError as error:
        try:
            await sandbox.reconnect()  # Raises if the container was taken away, which earns a retry.
        except ContainerDestroyedError:
            raise VerifierError(f"The container of {task.name} exited while it was graded.") from error
        raise VerifierError(f"The verifier of {task.name} was killed.") from error
    output = _without_secrets(tail.decode(errors="replace"), task.config.verifier.env)
    if problem:
        raise VerifierError(f"The verifier of {task.name} gave no reward: {problem}.", output)
    key = sandbox.stage.reward_key or (next(iter(rewards)) if len(rewards) == 1 else "reward")
    if key not in rewards:
        message = f"The verifier of {task.name} gave the rewards {list(rewards)}, and none is `{key}`."
        raise VerifierError(f"{message} Name the outcome in `environment.reward_key`.", output, rewards)
    return Grade(rewards[key], rewards, output)


async def _verify(sandbox: Sandbox) -> tuple[dict[str, float], str | None]:
    """The rewards, or why there are none."""
    # Whatever the policy put there goes first: a reward of its own, or a link to somewhere else.
    await sandbox.channel.call("script", 'rm -rf -- "$1"; mkdir -p -m 777 -- "$1"', _LOGS)
    with tempfile.TemporaryDirectory(prefix="llenvs-ray.grade.") as folder:
        paths = TrialPaths(Path(folder))
        paths.verifier_dir.mkdir()
        bridge = cast(Any, _Bridge(sandbox))
        try:
            result = await Verifier(
                sandbox.stage.task.harbor, paths, bridge, logger=logging.getLogger(__name__)
            ).verify()
            return {name: float(value) for name, value in (result.rewards or {}).items()}, None
        except RewardFileNotFoundError:
            return {}, f"it wrote neither reward.txt nor reward.json in {_LOGS}"
        except Exception as error:  # Harbor's verifier has no common base for its errors, and wraps ours in them.
            if isinstance(cause := error.__cause__ or error, LlenvsError):
                raise cause from None
            detail = str(error).rstrip(".") + (f" ({str(cause)[:300]})" if cause is not error else "")
            return {}, detail.replace(str(paths.verifier_dir), _LOGS)


def _without_secrets(text: str, declared: dict[str, str]) -> str:
    for name, template in declared.items():
        if is_sensitive_env_key(name) or is_sensitive_env_key(template):
            try:
                value = resolve_env_vars({name: template})[name]
            except ValueError:
                continue
            if len(value) >= _SHORTEST_SECRET:
                text = text.replace(value, "[redacted]")
    return text
