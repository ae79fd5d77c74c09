"""A container with its channel and its shell. When it falls silent, this gathers the evidence for `core.blame`."""

import asyncio
import secrets
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NoReturn, Self

from llenvs_ray.core import blame
from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import (
    ContainerDestroyedError,
    ContainerLostError,
    ContainerUnreachableError,
    RolloutError,
    RuntimeCallError,
    SnapshotError,
    StartError,
    TaskError,
)
from llenvs_ray.node.watch import NodeWatch
from llenvs_ray.runtimes import procfs
from llenvs_ray.runtimes.base import Capture, Container
from llenvs_ray.sandbox.channel import Channel, ChannelClosedError
from llenvs_ray.sandbox.independent import IndependentShell
from llenvs_ray.sandbox.original_tests import record_original_tests
from llenvs_ray.sandbox.output import KILLED_STATUS, CommandResult
from llenvs_ray.sandbox.preparation import prepare_container
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.sandbox.shell import Shell
from llenvs_ray.sandbox.tmux import TmuxShell

_SHELLS: dict[str, type[IndependentShell | TmuxShell]] = {
    "independent_exec": IndependentShell,
    "tmux_session": TmuxShell,
}
_CAUSES = {
    "exited": "the container's first process exited",
    "broken": "no process can start in it",
    "channel": "a command stopped the engine's process in it",
    "crowded_out": "a crowd of processes has used up its limits",
}
_NO_CONNECTION = (ChannelClosedError, ContainerUnreachableError, RuntimeCallError, TaskError)


class Sandbox:
    channel: Channel

    def __init__(self, prepared: PreparedTask, container: Container) -> None:
        self.prepared = prepared = (
            prepared if container.image is prepared.image else replace(prepared, image=container.image)
        )
        self.container = container
        self.stores: set[BlobStore] = set()
        """Where the layers that it stands on, and those captured from it, were put."""
        self.scratch = prepared.runtime.scratch / f"own-{secrets.token_hex(8)}"
        """A path for a folder that goes when it does."""
        self.exec_context = prepared.exec_context(prepared.task.agent_user)
        self.shell: Shell = _SHELLS[prepared.params.text_exec_mode](self.exec_context)
        self.watch = NodeWatch.current(prepared.runtime, prepared.task)

    @classmethod
    async def start(cls, prepared: PreparedTask) -> Self:
        """The task's first state: its entrypoint has run and it is healthy."""
        sandbox = cls(prepared, await prepared.runtime.start(prepared.container_spec(entrypoint=True)))
        async with sandbox._starting():
            await prepare_container(sandbox.prepared, sandbox.channel)
            await record_original_tests(sandbox.prepared, sandbox.channel, sandbox.scratch)
            await sandbox.shell.open(sandbox.channel)
        return sandbox

    @classmethod
    async def copy(cls, prepared: PreparedTask, capture: Capture, blobs: BlobStore, shell_state: bytes | None) -> Self:
        """A copy of a capture. The entrypoint has had its effect on that, and does not run again.

        Raises `SnapshotError` if no shell starts on its files. A policy can remove what that takes, and still go on
        in the shell that it has, so only a replay leads to such a state.
        """
        sandbox = cls(
            prepared, await prepared.runtime.start(prepared.container_spec(entrypoint=False), (capture, blobs))
        )
        sandbox.stores.add(blobs)
        try:
            async with sandbox._starting():
                await sandbox.shell.open(sandbox.channel, shell_state)
        except (StartError, TaskError) as error:
            raise SnapshotError(f"no shell starts in the copy: {error.__cause__ or error}") from error
        return sandbox

    async def run(self, command: str, timeout: float, max_chars: int) -> CommandResult:
        return await self.guarded(lambda: self.shell.run(command, timeout, max_chars))

    async def guarded(self, work: Callable[[], Awaitable[CommandResult]]) -> CommandResult:
        """Do something on the policy's behalf, over a channel that the policy may have killed, or may yet."""
        if self.channel.closed:
            await self.reconnect()
        try:
            return await work()
        except ChannelClosedError:
            await self.reconnect()
            return CommandResult("", KILLED_STATUS, "The shell was killed and a new one was started.")
        except ContainerUnreachableError as error:
            await self._await_explanation(error)
            await self._give_up(error, control_answers=await self._control_answers())

    async def is_full(self) -> bool:
        """Whether its memory is nearly used up. Raises the reason why it can run no more commands, if there is one."""
        try:
            await self.channel.check_intact()
            return (await self.channel.call("is_full"))[0] == 0
        except ChannelClosedError:
            await self.reconnect()
            return await self.container.status() == "broken"

    async def reconnect(self) -> None:
        """Open a new channel after the old one closed, or raise the reason why there can be none."""
        self.channel.close()
        await self._raise_if_explained(None)
        try:
            await self._connect()
        except _NO_CONNECTION as error:
            await self._await_explanation(error)
            control_answers = await self._control_answers()
            try:
                await self._connect()  # A fault of the runtime's may have passed before the control started.
            except _NO_CONNECTION as again:
                await self._give_up(again, control_answers=control_answers)

    async def restart(self, start: Callable[[], Awaitable[None]]) -> None:
        """`start` puts a new first process in the old one's place."""
        await start()
        await self.reconnect()
        await self._write_network_settings()

    async def close(self) -> None:
        if hasattr(self, "channel"):
            self.channel.close()
        try:
            await self.watch.remove(self.container)
        finally:
            await self.container.remove()
        if self.scratch.exists():
            await asyncio.to_thread(shutil.rmtree, self.scratch, ignore_errors=True)

    async def _write_network_settings(self) -> None:
        for path, content in self.prepared.network_settings.files().items():
            await self.channel.call("receive", path, str(len(content)), payload=content)

    async def _connect(self) -> None:
        self.channel = await Channel.open(self.container)
        try:
            await self.shell.open(self.channel)
        except BaseException:
            self.channel.close()
            raise

    async def _raise_if_explained(self, error: Exception | None, *, control_answers: bool = False) -> None:
        """Raise why the container is silent, unless that is unclear."""
        status = await self.container.status() if error else "running"
        stopped = await procfs.stopped(self.container.host_handle)
        match blame.for_silence(status, stopped, control_answers=control_answers):
            case "machine":
                raise ContainerLostError("The container was stopped or removed from outside.") from error
            case "policy":
                cause = _CAUSES.get(stopped or status) or f"it answers no more. {error}".rstrip(".")
                raise ContainerDestroyedError(cause) from error

    async def _await_explanation(self, error: Exception) -> None:
        for _ in range(10):  # The runtime learns of an exit a moment after the channel does.
            await self._raise_if_explained(error)
            await asyncio.sleep(0.1)

    async def _control_answers(self) -> bool:
        """Whether a fresh container works now. Harbor's environments can be stopped from outside without a trace."""
        if not self.container.host_handle:
            return False
        try:
            control = await Sandbox.start(self.prepared)
        except RolloutError:
            return False
        await control.close()
        return True

    async def _give_up(self, error: Exception, *, control_answers: bool) -> NoReturn:
        await self._raise_if_explained(error, control_answers=control_answers)
        raise ContainerUnreachableError(f"The container runs, but does not answer. {error}") from error

    @asynccontextmanager
    async def _starting(self) -> AsyncIterator[None]:
        """No policy has acted yet, so whatever fails here is not a policy's fault."""
        try:
            try:
                self.channel = await Channel.open(self.container)
                self.watch.add(self.container, self.prepared.task.harbor.config.environment.memory_mb)
                await self._write_network_settings()
                yield
            except (ChannelClosedError, RuntimeCallError) as error:
                await self._await_explanation(error)
                await self._give_up(error, control_answers=False)
        except BaseException as error:
            await self.close()
            if isinstance(error, ContainerDestroyedError | ContainerUnreachableError):
                raise StartError(f"Task {self.prepared.task.key.name} does not start: {error}") from error
            raise
