"""A sandbox as a whole Harbor environment, for Harbor's agents and for `harbor run`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

from llenvs_ray.core.errors import RolloutError
from llenvs_ray.env.transfer import download, upload
from llenvs_ray.sandbox.channel import Channel, ChannelClosedError
from llenvs_ray.sandbox.sandbox import Sandbox

_UNLIMITED_SECONDS = 30 * 86400
_MAX_ARGUMENT_BYTES = 100_000
_KILLED = 137


class SandboxEnvironment(BaseEnvironment):
    """Calls go down the sandbox's channel. Those that overlap open further ones."""

    sandbox: Sandbox

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._spare: list[Channel] = []
        self._busy: set[Channel] = set()
        self._pids: dict[Channel, str] = {}

    @staticmethod
    def type() -> str:
        return "llenvs-ray"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(disable_internet=True)

    def _validate_definition(self) -> None:
        """The task was checked as it was loaded."""

    async def start(self, force_build: bool) -> None:
        """The sandbox is running already."""

    async def stop(self, delete: bool) -> None:
        """The sandbox is its owner's to close."""
        while self._spare:
            self._spare.pop().close()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: float | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Both streams are in `stdout`, as under Docker. A call that is cancelled takes its command with it."""
        exec_context = self.sandbox.prepared.exec_context(self._resolve_user(user))
        async with self._channel() as channel:
            if len(command.encode(errors="replace")) > _MAX_ARGUMENT_BYTES:
                command = f'eval "$(<{await channel.hand_over(command.encode(errors="replace"))})"'
            running = asyncio.create_task(
                channel.execute(
                    ["bash", "-c", command],
                    timeout=timeout_sec or _UNLIMITED_SECONDS,
                    user=exec_context.user,
                    cwd=cwd or exec_context.cwd,
                    env=exec_context.env | (self._merge_env(env) or {}),
                )
            )
            try:
                status, output = await asyncio.shield(running)
            except ChannelClosedError:
                return ExecResult(stdout="", return_code=_KILLED)
            except asyncio.CancelledError:
                await self._abort(channel, running)
                raise
        if status is None:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=output.text(exact=True), return_code=status)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await asyncio.shield(self._upload(Path(source_path), str(target_path)))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await asyncio.shield(self._download(str(source_path), Path(target_path)))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)

    async def _upload(self, source: Path, target: str) -> None:
        async with self._channel() as channel:
            await upload(channel, source, target)

    async def _download(self, source: str, target: Path) -> None:
        async with self._channel() as channel:
            await download(channel, source, target)

    async def _abort(self, channel: Channel, running: asyncio.Task[Any]) -> None:
        with suppress(RolloutError):
            async with self._channel() as other:
                while not running.done():
                    await other.call("abort", self._pids[channel])
                    await asyncio.wait([running], timeout=0.2)
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)

    @asynccontextmanager
    async def _channel(self) -> AsyncIterator[Channel]:
        if self.sandbox.channel.closed:
            await self.sandbox.reconnect()
        free = (each for each in (self.sandbox.channel, *self._spare) if each not in self._busy and not each.closed)
        if not (channel := next(free, None)):
            self._spare.append(channel := await Channel.open(self.sandbox.container))
        self._busy.add(channel)
        try:
            if channel not in self._pids:
                self._pids[channel] = (await channel.call("script", "printf $$"))[1].decode()
            yield channel
        finally:
            self._busy.remove(channel)
