"""The engine's handle on a container that a `Supervisor` runs in the node daemon."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from llenvs_ray.core.blame import ContainerStatus
from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import RuntimeCallError, SnapshotError
from llenvs_ray.runtimes.base import Capture, FilesDigest, HostHandle, Image, NamespaceTarget, Pipe
from llenvs_ray.runtimes.daemon.client import DaemonClient
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon, RootSpec
from llenvs_ray.runtimes.daemon.supervisor import Launched, Supervisor
from llenvs_ray.runtimes.fifos import FifoPipe, start_with_pipe
from llenvs_ray.runtimes.launchers.base import removed_on_failure


class DaemonContainer:
    """Implements `Container` for every launcher that has a supervisor."""

    def __init__(self, daemon: DaemonClient, image: Image) -> None:
        name = daemon.new_container_name()
        self.daemon, self.image, self.name = daemon, image, name
        self.supervisor_type: type[Supervisor[Any]] | None = None
        self.launched = Launched(HostHandle(self.name), None, ())
        self.execute: Callable[[Sequence[str], str], Awaitable[None]]
        """The request with which `attach` starts a process. It takes the command, and a folder of FIFOs."""
        self.execute = lambda argv, streams: daemon.call(NodeDaemon.execute, name, argv, streams)
        self._launching: asyncio.Task[Launched] | None = None
        self._init_pipe: FifoPipe | None = None
        self._is_attached = self._is_copy = False
        self._early: tuple[tuple[str, ...], FifoPipe] | None = None

    def open_init_pipe(self) -> str:
        """Make the FIFOs for the first process's own standard streams, and return their folder.

        Call this before `launch` if the first process is to start the first attached command itself, which makes that
        command part of every dump. The first `attach` then uses these streams. Except in a copy, where the command
        already runs, it sends the number of arguments and then each argument, all ended by NUL.
        """
        self._init_pipe = FifoPipe(self.daemon.folder)
        return str(self._init_pipe.folder)

    def open_early_pipe(self, argv: Sequence[str]) -> str:
        """Make the FIFOs of a command that starts along with the container, and return their folder.

        Call this before `launch`. The first `attach` of that command then only takes over these streams.
        """
        self._early = tuple(argv), FifoPipe(self.daemon.folder)
        return str(self._early[1].folder)

    async def launch[Options](
        self, kind: type[Supervisor[Options]], options: Options, root: RootSpec, *, is_copy: bool
    ) -> None:
        """Have the daemon make the root filesystem and start a supervisor on it. Remove the container if that fails."""
        self.supervisor_type, self._is_copy = kind, is_copy
        async with removed_on_failure(self, restoring=is_copy):
            # The daemon carries on with a launch whose caller is cancelled, so `remove` has to wait for this task.
            self._launching = asyncio.create_task(self.daemon.call(NodeDaemon.launch, self.name, root, kind, options))
            try:
                self.launched = await asyncio.shield(self._launching)
            finally:
                if pipe := self._unattached_pipe():
                    pipe.finish_handover()

    @property
    def host_handle(self) -> HostHandle:
        return self.launched.host_handle

    @property
    def inherited_bytes(self) -> int:
        return self.launched.inherited_bytes

    async def files_size(self) -> int:
        return await self.daemon.call(NodeDaemon.files_size, self.name)

    async def attach(self, argv: Sequence[str]) -> Pipe:
        if self._early and self._early[0] == tuple(argv):
            (_, pipe), self._early = self._early, None
            return pipe
        if not self._init_pipe or self._is_attached:
            return await start_with_pipe(self.daemon.folder, partial(self.execute, argv))
        self._is_attached = True
        try:
            await self._init_pipe.write(b"" if self._is_copy else "\0".join([str(len(argv)), *argv, ""]).encode())
        except ConnectionError:
            raise RuntimeCallError("The container's first process is gone.") from None
        return self._init_pipe

    def terminal(self, argv: Sequence[str], *, tty: bool) -> list[str]:
        return [*((tty and self.launched.terminal_with_tty) or self.launched.terminal), *argv]

    async def namespace_target(self) -> NamespaceTarget | None:
        return self.launched.namespace_target

    async def digest_files(self, *, idle: bool, listing: bool = False) -> FilesDigest | None:
        if not self.launched.writes_to_root:
            return None
        return await self.daemon.call(
            NodeDaemon.digest_files, self.name, None if idle else self.host_handle.pid, listing
        )

    async def capture(self, blobs: BlobStore, *, memory: bool, idle: bool) -> Capture:
        try:
            return await self.daemon.call(NodeDaemon.capture, self.name, blobs, memory, idle)
        except RuntimeCallError as error:
            raise SnapshotError(str(error)) from error

    async def status(self) -> ContainerStatus:
        return await self.daemon.call(NodeDaemon.status, self.name)

    async def remove(self) -> None:
        if pipe := self._unattached_pipe():
            pipe.close()
        if self._launching:
            if not self._launching.done():
                await self.daemon.call(NodeDaemon.interrupt, self.name)
            await asyncio.gather(self._launching, return_exceptions=True)
        await self.daemon.call(NodeDaemon.release, self.name)

    def _unattached_pipe(self) -> FifoPipe | None:
        return self._early[1] if self._early else self._init_pipe
