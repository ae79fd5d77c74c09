"""Unrestricted access to a container, for Harbor's agents and for `harbor run`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from harbor.environments.base import ExecResult

from llenvs_ray.core.errors import RolloutError
from llenvs_ray.env import transfer
from llenvs_ray.sandbox.channel import Channel, ChannelClosedError
from llenvs_ray.sandbox.output import KILLED_STATUS
from llenvs_ray.sandbox.sandbox import Sandbox

_UNLIMITED_SECONDS = 30 * 86400


class ChannelAccess:
    """Calls use the sandbox's channel. A channel serves one request at a time, so concurrent calls open more."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._extra_channels: list[Channel] = []
        self._busy: set[Channel] = set()
        self._pids: dict[Channel, str] = {}

    async def run(
        self, command: str, *, user: str | int | None, cwd: str | None, env: dict[str, str], timeout: float | None
    ) -> ExecResult:
        """Cancelling the call kills its command."""
        context = self._sandbox.prepared.exec_context(user)
        async with self._free_channel() as channel:
            running = asyncio.create_task(
                channel.execute(
                    ["bash", "-c", await channel.fit_in_argument(command)],
                    timeout=timeout or _UNLIMITED_SECONDS,
                    user=context.user,
                    cwd=cwd or context.cwd,
                    env=context.env | env,
                )
            )
            try:
                status, output = await asyncio.shield(running)
            except ChannelClosedError:
                return ExecResult(stdout="", return_code=KILLED_STATUS)
            except asyncio.CancelledError:
                await self._abort(channel, running)
                raise
        if status is None:
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        return ExecResult(stdout=output.text(exact=True), return_code=status)

    async def upload(self, source: Path, target: str) -> None:
        await self._transfer(lambda channel: transfer.upload(channel, source, target))

    async def download_file(self, source: str, target: Path) -> None:
        await self._transfer(lambda channel: transfer.download(channel, source, target))

    async def download_dir(self, source: str, target: Path) -> None:
        await self.download_file(source, target)

    def close_extra_channels(self) -> None:
        while self._extra_channels:
            self._extra_channels.pop().close()

    async def _transfer(self, copy: Callable[[Channel], Awaitable[None]]) -> None:
        """A transfer finishes even if it is cancelled, because half a request would leave its channel unusable."""

        async def on_free_channel() -> None:
            async with self._free_channel() as channel:
                await copy(channel)

        await asyncio.shield(on_free_channel())

    async def _abort(self, channel: Channel, running: asyncio.Task[Any]) -> None:
        """Kill the command that `channel` is busy with, through another channel."""
        with suppress(RolloutError):
            async with self._free_channel() as other:
                while not running.done():
                    await other.call("abort", self._pids[channel])
                    await asyncio.wait([running], timeout=0.2)
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)

    @asynccontextmanager
    async def _free_channel(self) -> AsyncIterator[Channel]:
        if self._sandbox.channel.closed:
            await self._sandbox.reconnect()
        channels = (self._sandbox.channel, *self._extra_channels)
        if not (channel := next((each for each in channels if each not in self._busy and not each.closed), None)):
            self._extra_channels.append(channel := await Channel.open(self._sandbox.container))
        self._busy.add(channel)
        try:
            if channel not in self._pids:
                self._pids[channel] = (await channel.call("script", "printf $$"))[1].decode()
            yield channel
        finally:
            self._busy.remove(channel)
