"""The container as its verifier sees it: with the original `/tests` and an empty `/logs/verifier`.

On the engine's own runtimes both are private to the verifier. Harbor's environments offer no way to make them so, and
a separate verifier's container has no process of the policy's to keep out.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import IO, Protocol

from filelock import AsyncFileLock

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes.base import NamespaceTarget
from llenvs_ray.runtimes.gvisor.runtime import GvisorContainer
from llenvs_ray.runtimes.isolation.client import isolated_view
from llenvs_ray.runtimes.isolation.settings import LOGS, TESTS
from llenvs_ray.runtimes.podman.limits import unenforced
from llenvs_ray.sandbox.channel import Channel, ChannelClosedError
from llenvs_ray.sandbox.original_tests import OWN_RECORD, shared_record
from llenvs_ray.sandbox.output import MAX_CHARS
from llenvs_ray.sandbox.sandbox import Sandbox

_EMPTY = 'rm -rf -- "$1"; mkdir -p -m "$2" -- "$1"'
_STILL_MOUNTED = 'for path; do [[ $(</proc/self/mounts) == *" $path tmpfs "* ]] || return; done'
_CLEAR_UP_SECONDS = 60


class View(Protocol):
    """What fails inside the container raises `OSError`."""

    async def execute(
        self, argv: Sequence[str], *, timeout: float, user: str, cwd: str, env: Mapping[str, str]
    ) -> tuple[int | None, str]:
        """The status, which is None if the program was killed at the timeout, and both its streams as one."""

    async def unpack(self, archive: IO[bytes], target: str) -> None:
        """Extract a tar archive into a directory, which is made if it is missing."""

    async def read(self, path: str, count: int) -> bytes | None:
        """The start of a regular file, or with a negative count its end. None if there is no such file."""

    async def make_executable(self, path: str) -> None: ...


class ChannelView:
    """It works through a channel, with the container's own tools."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def execute(
        self, argv: Sequence[str], *, timeout: float, user: str, cwd: str, env: Mapping[str, str]
    ) -> tuple[int | None, str]:
        status, output = await self._channel.execute(argv, timeout=timeout, user=user, cwd=cwd, env=env)
        return status, output.text(exact=True)

    async def unpack(self, archive: IO[bytes], target: str) -> None:
        _check(await self._channel.unpack(archive, target))

    async def read(self, path: str, count: int) -> bytes | None:
        status, content = await self._channel.call("fetch", path, str(count))
        return None if status else content

    async def make_executable(self, path: str) -> None:
        _check(await self._channel.call("script", 'chmod +x -- "$1"', path))


@asynccontextmanager
async def verifier_view(sandbox: Sandbox) -> AsyncIterator[View]:
    """Raises `OSError` if it cannot be made, or did not stay intact."""
    if not sandbox.prepared.task.steps:  # A separate verifier's container.
        await sandbox.channel.call("script", _EMPTY, LOGS, "777")
        yield ChannelView(sandbox.channel)
        return
    original = await _original_tests(sandbox)
    opening: AbstractAsyncContextManager[View]
    if namespace_target := await sandbox.container.namespace_target():
        opening = _from_outside(sandbox, namespace_target)
    elif isinstance(sandbox.container, GvisorContainer):
        opening = _inside_gvisor(sandbox.container, sandbox.prepared.shows_tests)
    else:
        opening = _shared(sandbox.channel)
    async with opening as view:
        if original.stat().st_size:
            with original.open("rb") as archive:
                await view.unpack(archive, TESTS)
        yield view


def _from_outside(sandbox: Sandbox, namespace_target: NamespaceTarget) -> AbstractAsyncContextManager[View]:
    # Out of memory, the kernel is to kill the tests as readily as a command. `limits.sh` gives those the same score.
    megabytes = sandbox.prepared.task.harbor.config.environment.memory_mb
    score = 2 * min(8 * 10**9 // (megabytes * 2**20) + 1, 500) if megabytes and "memory" not in unenforced() else 0
    return isolated_view(
        namespace_target, shows_tests=sandbox.prepared.shows_tests, oom_score=score, max_output=MAX_CHARS
    )


@asynccontextmanager
async def _inside_gvisor(container: GvisorContainer, shows_tests: bool) -> AsyncIterator[View]:
    try:
        channel = await Channel.open(container.isolated(shows_tests))
    except ChannelClosedError:
        raise OSError("under gVisor it takes the container's mount, umount, unshare, mkdir and ln") from None
    with closing(channel):
        try:
            yield ChannelView(channel)
            if (await channel.call("script", _STILL_MOUNTED, TESTS, LOGS))[0]:
                raise OSError(f"{TESTS} or {LOGS} was moved or removed while the tests ran")
        finally:
            with suppress(ChannelClosedError, TimeoutError):  # The channel closes once the mounts are undone.
                async with asyncio.timeout(_CLEAR_UP_SECONDS):
                    await channel.call("script", 'kill -KILL "$relay_pid"; exit')


@asynccontextmanager
async def _shared(channel: Channel) -> AsyncIterator[View]:
    for path, mode in ((TESTS, "755"), (LOGS, "777")):
        await channel.call("script", _EMPTY, path, mode)
    yield ChannelView(channel)


async def _original_tests(sandbox: Sandbox) -> Path:
    """A node that has only started copies of the task starts one fresh container to learn them."""
    if (own := sandbox.scratch / OWN_RECORD).exists():
        return own
    if not (shared := shared_record(sandbox.prepared)).exists():
        try:
            async with AsyncFileLock(shared.with_suffix(".lock")):
                if not shared.exists():
                    await (await Sandbox.start(sandbox.prepared)).close()
        except OSError as error:
            raise MachineError(f"Cannot write to the scratch folder {shared.parent}: {error.strerror}.") from error
    return shared


def _check(reply: tuple[int, bytes]) -> None:
    if reply[0]:
        raise OSError(reply[1].decode(errors="replace").strip())
