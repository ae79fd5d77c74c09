"""The container as its verifier sees it: with the original `/tests` and an empty `/logs/verifier`.

On the engine's own runtimes both folders are private mounts that the policy's processes cannot write. Harbor's
environments offer no way to make such mounts. A separate verifier container needs none, as no policy has run in it.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import IO

from filelock import AsyncFileLock

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes.base import Container, NamespaceTarget
from llenvs_ray.runtimes.isolation.client import IsolatedView, isolated_view
from llenvs_ray.runtimes.isolation.settings import LOGS, TESTS
from llenvs_ray.runtimes.launchers.gvisor.launcher import isolated_in_gvisor
from llenvs_ray.runtimes.podman.limits import unenforced
from llenvs_ray.sandbox.channel import Channel, ChannelClosedError
from llenvs_ray.sandbox.original_tests import shared_record
from llenvs_ray.sandbox.output import MAX_CHARS
from llenvs_ray.sandbox.sandbox import Sandbox

_EMPTY_FOLDERS_SCRIPT = 'while (($#)); do rm -rf -- "$1"; mkdir -p -m "$2" -- "$1"; shift 2; done'
"""Its arguments are pairs of a path and a mode."""
_STILL_MOUNTED_SCRIPT = 'for path; do [[ $(</proc/self/mounts) == *" $path tmpfs "* ]] || return; done'
_UNMOUNT_SECONDS = 60


class ChannelView:
    """Works through a channel, with the container's own tools. A failure inside the container raises `OSError`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def execute(
        self, argv: Sequence[str], *, timeout: float, user: str, cwd: str, env: Mapping[str, str]
    ) -> tuple[int | None, str]:
        """Return the exit status, which is None after a timeout, and both output streams as one text."""
        status, output = await self._channel.execute(argv, timeout=timeout, user=user, cwd=cwd, env=env)
        return status, output.text(exact=True)

    async def unpack(self, archive: IO[bytes], target: str) -> None:
        """Extract a tar archive into the directory `target`, which is created if it is missing."""
        _raise_on_failure(await self._channel.unpack(archive, target))

    async def read(self, path: str, count: int) -> bytes | None:
        """Return the first `count` bytes of a regular file, or its last if `count` is negative, or else None."""
        status, content = await self._channel.call("fetch", path, str(count))
        return None if status else content

    async def make_executable(self, path: str) -> None:
        _raise_on_failure(await self._channel.call("script", 'chmod +x -- "$1"', path))


type VerifierView = IsolatedView | ChannelView
"""`IsolatedView` has the same methods, and carries them out from the host, inside the container's namespaces."""


@asynccontextmanager
async def verifier_view(sandbox: Sandbox) -> AsyncIterator[VerifierView]:
    """Raises `OSError` if the two folders cannot be set up, or were moved or removed while the view was open."""
    if not sandbox.prepared.task.steps:  # Only a separate verifier container has no steps.
        await sandbox.channel.call("script", _EMPTY_FOLDERS_SCRIPT, LOGS, "777")
        yield ChannelView(sandbox.channel)
        return
    original, has_tests = await _original_tests(sandbox)
    opener: AbstractAsyncContextManager[VerifierView]
    if namespace_target := await sandbox.container.namespace_target():
        opener = _isolated_from_host(sandbox, namespace_target)
    elif handle := isolated_in_gvisor(sandbox.container, sandbox.prepared.shows_tests):
        opener = _through_own_channel(handle)
    else:
        opener = _not_isolated(sandbox.channel)
    async with opener as view:
        if has_tests:
            with original.open("rb") as archive:
                await view.unpack(archive, TESTS)
        yield view


def _isolated_from_host(
    sandbox: Sandbox, namespace_target: NamespaceTarget
) -> AbstractAsyncContextManager[VerifierView]:
    # The OOM killer should pick the tests as readily as a command, so they get the score that `channel.sh` gives one.
    megabytes = sandbox.prepared.task.memory_mb
    score = 2 * min(8 * 10**9 // (megabytes * 2**20) + 1, 500) if megabytes and "memory" not in unenforced() else 0
    return isolated_view(
        namespace_target, shows_tests=sandbox.prepared.shows_tests, oom_score=score, max_output=MAX_CHARS
    )


@asynccontextmanager
async def _through_own_channel(isolated: Container) -> AsyncIterator[VerifierView]:
    try:
        channel = await Channel.open(isolated)
    except ChannelClosedError:
        raise OSError("under gVisor it takes the container's mount, umount, unshare, mkdir and ln") from None
    with closing(channel):
        try:
            yield ChannelView(channel)
            if (await channel.call("script", _STILL_MOUNTED_SCRIPT, TESTS, LOGS))[0]:
                raise OSError(f"{TESTS} or {LOGS} was moved or removed while the tests ran")
        finally:
            with suppress(ChannelClosedError, TimeoutError):  # The channel closes once the mounts are undone.
                async with asyncio.timeout(_UNMOUNT_SECONDS):
                    await channel.call("script", 'kill -KILL "$relay_pid"; exit')


@asynccontextmanager
async def _not_isolated(channel: Channel) -> AsyncIterator[VerifierView]:
    await channel.call("script", _EMPTY_FOLDERS_SCRIPT, TESTS, "755", LOGS, "777")
    yield ChannelView(channel)


async def _original_tests(sandbox: Sandbox) -> tuple[Path, bool]:
    """Return the record of `/tests`, and whether there was such a folder."""
    record = sandbox.own_tests_record or shared_record(sandbox.prepared)
    with suppress(FileNotFoundError):
        return record, record.stat().st_size > 0
    try:  # This node has only run copies of the task, so it starts a container to make the record.
        async with AsyncFileLock(record.with_suffix(".lock")):
            if not record.exists():
                await (await Sandbox.start(sandbox.prepared)).close()
        return record, record.stat().st_size > 0
    except OSError as error:
        raise MachineError(f"Cannot write to the scratch folder {record.parent}: {error.strerror}.") from error


def _raise_on_failure(result: tuple[int, bytes]) -> None:
    status, output = result
    if status:
        raise OSError(output.decode(errors="replace").strip())
