"""A container with its channel and its shell, and the one place that decides whose fault a dead channel is."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NoReturn, Self

from harbor.environments.definition import should_upload_environment_dir

from llenvs_ray.core.blobs import Blobs
from llenvs_ray.core.errors import (
    ContainerDestroyedError,
    ContainerLostError,
    ContainerUnreachableError,
    RuntimeCallError,
    StartError,
    TaskError,
)
from llenvs_ray.core.files import script_text
from llenvs_ray.runtimes.base import Capture, Container
from llenvs_ray.runtimes.health import await_health
from llenvs_ray.shell.base import Shell
from llenvs_ray.shell.channel import Channel, ChannelClosedError
from llenvs_ray.shell.independent import IndependentShell
from llenvs_ray.shell.output import Outcome
from llenvs_ray.shell.stage import TMUX_INSTALL_SECONDS, Stage
from llenvs_ray.shell.tmux import TmuxShell
from llenvs_ray.tasks.images import Healthcheck

_SHELLS: dict[str, type[IndependentShell | TmuxShell]] = {
    "independent_exec": IndependentShell,
    "tmux_session": TmuxShell,
}


class Sandbox:
    channel: Channel

    def __init__(self, stage: Stage, container: Container) -> None:
        self.stage = stage = replace(stage, image=container.image)
        self.container = container
        self.stores: set[Blobs] = set()
        """Where the layers that it stands on, and those captured from it, were put."""
        self.seat = stage.seat(stage.task.harbor.config.agent.user)
        self.shell: Shell = _SHELLS[stage.params.text_exec_mode](self.seat)

    @classmethod
    async def start(cls, stage: Stage) -> Self:
        """The task's first state: its entrypoint has run and it is healthy."""
        sandbox = cls(stage, await stage.runtime.start(stage.spec(entrypoint=True)))
        async with sandbox._starting():
            await sandbox._set_up()
            await sandbox._await_health()
            await sandbox.shell.open(sandbox.channel)
        return sandbox

    @classmethod
    async def copy(cls, stage: Stage, capture: Capture, blobs: Blobs, shell_state: bytes | None) -> Self:
        """A copy of a capture. The entrypoint has had its effect on that, and does not run again."""
        sandbox = cls(stage, await stage.runtime.start(stage.spec(entrypoint=False), (capture, blobs)))
        sandbox.stores.add(blobs)
        async with sandbox._starting():
            await sandbox.shell.open(sandbox.channel, shell_state)
        return sandbox

    async def run(self, command: str, timeout: float, max_chars: int) -> Outcome:
        return await self.guarded(lambda: self.shell.run(command, timeout, max_chars))

    async def guarded(self, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Do something on the policy's behalf, over a channel that the policy may have killed, or may yet."""
        if self.channel.closed:
            await self.reconnect()
        try:
            return await work()
        except ChannelClosedError:
            await self.reconnect()
            return Outcome("", 137, "The shell was killed and a new one was started.")
        except ContainerUnreachableError as error:
            await self._blame(error)

    async def is_full(self) -> bool:
        """Whether its memory is nearly used up. Raises the reason why it can run no more commands, if there is one."""
        try:
            await self.channel.check_intact()
            return (await self.channel.call("is_full"))[0] == 0
        except ChannelClosedError:
            await self.reconnect()
            return await self.container.fate() == "broken"

    async def reconnect(self) -> None:
        """Open a new channel after the old one closed, or raise the reason why there can be none."""
        self.channel.close()
        try:
            self.channel = await Channel.open(self.container)
            await self.shell.open(self.channel)
        except (ChannelClosedError, ContainerUnreachableError, RuntimeCallError) as error:
            await self._blame(error)

    async def close(self) -> None:
        if hasattr(self, "channel"):
            self.channel.close()
        await self.container.remove()

    async def _blame(self, error: Exception) -> NoReturn:
        deadline = time.monotonic() + 1  # The runtime learns of an exit a moment after the channel does.
        while time.monotonic() < deadline:
            match await self.container.fate():
                case "lost":
                    raise ContainerLostError("The container was stopped or removed from outside.") from error
                case "exited":
                    raise ContainerDestroyedError("the container's first process exited") from error
                case "broken":
                    raise ContainerDestroyedError("no process can start in it") from error
            await asyncio.sleep(0.1)
        raise ContainerUnreachableError(f"The container runs, but does not answer. {error}") from error

    @asynccontextmanager
    async def _starting(self) -> AsyncIterator[None]:
        """No policy has acted yet, so whatever fails here is not a policy's fault."""
        try:
            try:
                self.channel = await Channel.open(self.container)
                yield
            except (ChannelClosedError, RuntimeCallError) as error:
                await self._blame(error)
        except BaseException as error:
            await self.close()
            if isinstance(error, ContainerDestroyedError | ContainerUnreachableError):
                raise StartError(f"Task {self.stage.task.key.name} does not start: {error}") from error
            raise

    async def _set_up(self) -> None:
        task, seat = self.stage.task.harbor, self.seat
        status, problem = await self.channel.call("script", script_text(__package__, "setup.sh"), seat.user, seat.cwd)
        folder = task.paths.environment_dir
        if not status and should_upload_environment_dir(folder, docker_image=task.config.environment.docker_image):
            status, problem = await self.channel.upload(folder, seat.cwd)
        if status:
            raise TaskError(f"Task {task.name} cannot be set up: {problem.decode(errors='replace').strip()}.")
        if self.stage.params.wants_tmux and not self.stage.runtime.builds_images:
            script = script_text(__package__, "install_tmux.sh")
            ending, output = await self.channel.execute(["sh", "-c", script], timeout=TMUX_INSTALL_SECONDS)
            if ending != 0:
                raise StartError(f"Cannot install tmux for {task.name}: {output.text(500)}")
            await self.channel.call("write", "started", "")  # The installation's logs are no part of a fingerprint.

    async def _await_health(self) -> None:
        checks, seat = [self.stage.image.healthcheck], self.stage.seat(None)
        if stated := self.stage.task.harbor.config.environment.healthcheck:
            times = (stated.interval_sec, stated.timeout_sec, stated.start_period_sec)
            checks.append(Healthcheck(("bash", "-c", stated.command), *times, stated.retries))

        async def attempt(check: Healthcheck) -> tuple[int | None, str]:
            status, output = await self.channel.execute(
                check.argv, timeout=check.timeout, user=seat.user, cwd=seat.cwd, env=seat.env
            )
            return status, output.text(500)

        for check in checks:
            await await_health(f"Task {self.stage.task.key.name}", check, attempt)
