"""A container with its channel and its shell, and the one place that decides whose fault a dead channel is."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import NoReturn, Self

from harbor.environments.definition import should_upload_environment_dir

from llenvs_ray.core.blobs import Blobs
from llenvs_ray.core.config import EnvParams
from llenvs_ray.core.errors import (
    ContainerDestroyedError,
    ContainerLostError,
    ContainerUnreachableError,
    RuntimeCallError,
    StartError,
    TaskError,
)
from llenvs_ray.runtimes.base import Capture, Container, ContainerSpec, Healthcheck, Image, Runtime
from llenvs_ray.shell.base import Seat, Shell
from llenvs_ray.shell.channel import Channel, ChannelClosedError, script_text
from llenvs_ray.shell.independent import IndependentShell
from llenvs_ray.shell.output import Outcome
from llenvs_ray.shell.tmux import TmuxShell
from llenvs_ray.tasks.task import Task

# Waits on a pipe that never speaks. As the first process it reaps orphans, and no signal from within can end it.
IDLE = ("bash", "-c", "while :; do read -r _ <> <(:); done", "llenvs-ray-idle")
_SHELLS: dict[str, type[IndependentShell | TmuxShell]] = {
    "independent_exec": IndependentShell,
    "tmux_session": TmuxShell,
}


@dataclass(frozen=True)
class Stage:
    """All that it takes to start one task's containers."""

    runtime: Runtime
    task: Task
    image: Image
    params: EnvParams
    reward_key: str | None = None

    def seat(self, user: str | int | None) -> Seat:
        """As `user`, or as the image's own where that is None."""
        declared = self.image.env | self.task.env
        return Seat(
            user=(self.image.user or "0") if user is None else str(user),
            cwd=self.task.harbor.config.environment.workdir or self.image.workdir,
            env={"HOME": declared["HOME"]} if "HOME" in declared else {},
        )

    def spec(self, *, entrypoint: bool) -> ContainerSpec:
        config = self.task.harbor.config.environment
        command = (*self.image.entrypoint, *IDLE) if entrypoint else IDLE
        return ContainerSpec(self.image, command, self.task.env, self.task.network, config.cpus, config.memory_mb)


class Sandbox:
    channel: Channel

    def __init__(self, stage: Stage, container: Container) -> None:
        self.stage = stage
        self.container = container
        self._seat = stage.seat(stage.task.harbor.config.agent.user)
        self.shell: Shell = _SHELLS[stage.params.text_exec_mode](self._seat)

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
        async with sandbox._starting():
            await sandbox.shell.open(sandbox.channel, shell_state)
        return sandbox

    async def run(self, command: str, timeout: float, max_chars: int) -> Outcome:
        if self.channel.closed:
            await self.reconnect()
        try:
            return await self.shell.run(command, timeout, max_chars)
        except ChannelClosedError:
            await self.reconnect()
            return Outcome("", 137, "The shell was killed and a new one was started.")

    async def reconnect(self) -> None:
        """Open a new channel after the old one closed, or raise the reason why there can be none."""
        self.channel.close()
        try:
            self.channel = await Channel.open(self.container)
            await self.shell.open(self.channel)
        except (ChannelClosedError, RuntimeCallError) as error:
            await self._blame(error)

    async def close(self) -> None:
        if hasattr(self, "channel"):
            self.channel.close()
        await self.container.remove()

    async def _blame(self, error: Exception) -> NoReturn:
        for _ in range(10):  # The runtime learns of an exit a moment after the channel does.
            match await self.container.fate():
                case "lost":
                    raise ContainerLostError("The container was stopped or removed from outside.") from error
                case "exited":
                    raise ContainerDestroyedError("the container's first process exited") from error
            await asyncio.sleep(0.1)
        raise ContainerUnreachableError(f"The container runs, but bash does not start in it. {error}") from error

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
        task, seat = self.stage.task.harbor, self._seat
        status, problem = await self.channel.call("script", script_text(__package__, "setup.sh"), seat.user, seat.cwd)
        folder = task.paths.environment_dir
        if not status and should_upload_environment_dir(folder, docker_image=task.config.environment.docker_image):
            status, problem = await self.channel.upload(folder, seat.cwd)
        if status:
            raise TaskError(f"Task {task.name} cannot be set up: {problem.decode(errors='replace').strip()}.")

    async def _await_health(self) -> None:
        checks = [self.stage.image.healthcheck]
        if stated := self.stage.task.harbor.config.environment.healthcheck:
            checks.append(
                Healthcheck(
                    stated.command, stated.interval_sec, stated.timeout_sec, stated.start_period_sec, stated.retries
                )
            )
        for check in filter(None, checks):
            await self._pass(check, replace(self.stage.seat(None), cwd=self._seat.cwd))

    async def _pass(self, check: Healthcheck, seat: Seat) -> None:
        """A check gets as long as Docker would give it, but is polled faster, so that no step waits out an interval."""
        deadline = time.monotonic() + check.start_period + check.retries * check.interval
        pause, failures = 0.02, 0
        while True:
            status, output = await self.channel.execute(
                ["bash", "-c", check.command], timeout=check.timeout, user=seat.user, cwd=seat.cwd, env=seat.env
            )
            if status == 0:
                return
            failures += 1
            if failures >= check.retries and time.monotonic() > deadline:
                name = self.stage.task.key.name
                raise StartError(f"Task {name} never passed its healthcheck `{check.command}`. {output.text(500)}")
            await asyncio.sleep(pause := min(pause * 1.5, check.interval))
