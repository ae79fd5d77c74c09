"""The engine's handle on a container that the keeper runs with runc."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llenvs_ray.core.blame import ContainerStatus
from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import RuntimeCallError, SnapshotError
from llenvs_ray.runtimes.base import Capture, ContainerSpec, FilesDigest, HostHandle, NamespaceTarget, Pipe
from llenvs_ray.runtimes.fifos import piped
from llenvs_ray.runtimes.keeper.client import ask_keeper
from llenvs_ray.runtimes.podman.command import Podman
from llenvs_ray.runtimes.podman.limits import has_hit_limits
from llenvs_ray.runtimes.runc.command import runc
from llenvs_ray.runtimes.sessions import SOCKETS


class RuncContainer:
    def __init__(self, session: str, podman: Podman, name: str, spec: ContainerSpec) -> None:
        self.name, self.image = name, spec.image
        self._session, self._podman, self._spec = session, podman, spec
        self._pid = 0
        self._starting: list[asyncio.Task[None]] = []

    async def start(self, pattern: Path, origin: tuple[Capture, BlobStore] | None) -> None:
        """The keeper goes on with a start that is cancelled, so a removal waits for it."""
        self._starting.append(asyncio.create_task(self._start(pattern, origin)))
        await asyncio.shield(self._starting[0])

    async def _start(self, pattern: Path, origin: tuple[Capture, BlobStore] | None) -> None:
        spec, (capture, blobs) = self._spec, origin or (Capture(()), None)
        network = spec.network and not spec.host_network
        # runc's own empty network comes back from a dump with `lo` down. One that the keeper made has it up beforehand.
        loopback = network or (not spec.network and os.geteuid() == 0)
        root = {"image": spec.image.id, "layers": capture.layers, "blobs": blobs, "loopback": loopback}
        await ask_keeper(self._session, "mount", name=self.name, **root)
        self._pid = await self._ask(
            "start",
            pattern=str(pattern),
            argv=spec.command,
            is_fresh=not origin,
            network=network,
            tcp_close=spec.dump.tcp_close,
            memory=capture.memory,
            blobs=blobs,
        )

    @property
    def host_handle(self) -> HostHandle:
        return HostHandle(self.name, self._pid)

    async def attach(self, argv: Sequence[str]) -> Pipe:
        return await piped(SOCKETS / self._session, lambda ends: self._ask("execute", argv=list(argv), streams=ends))

    def terminal(self, argv: Sequence[str], *, tty: bool) -> list[str]:
        command = runc(self._session, "exec", *["--tty"] * tty, "--user=0:0", "--cwd=/", self.name, *argv)
        return self._podman("unshare", *command) if os.geteuid() else command

    async def namespace_target(self) -> NamespaceTarget:
        return NamespaceTarget(self._session, self.name, self._pid, f"containers/{self.name}/config.json")

    async def digest_files(self, *, idle: bool, listing: bool = False) -> FilesDigest:
        pid = None if idle else self._pid
        return FilesDigest(*await ask_keeper(self._session, "digest_files", name=self.name, pid=pid, listing=listing))

    async def capture(self, blobs: BlobStore, *, memory: bool, idle: bool) -> Capture:
        wanted = {"--tcp-established": self._spec.dump.tcp_established, "--file-locks": self._spec.dump.file_locks}
        flags = [option for option, is_on in wanted.items() if is_on] if memory else None
        freeze = os.geteuid() == 0 and (memory or not idle)  # Without root there is no freezer, and no memory to match.
        try:
            digest_files, layers, dump = await self._ask(
                "capture", blobs=blobs, idle=idle, freeze=freeze, dump_options=flags
            )
        except RuntimeCallError as error:
            raise SnapshotError(str(error)) from error
        return Capture(tuple(layers), dump, FilesDigest(*digest_files))

    async def status(self) -> ContainerStatus:
        status: ContainerStatus = await self._ask("status")
        return "broken" if status == "running" and has_hit_limits(self._pid, self._spec) else status

    async def remove(self) -> None:
        if self._starting and not self._starting[0].done():
            await self._ask("hurry")
        await asyncio.gather(*self._starting, return_exceptions=True)
        await ask_keeper(self._session, "release", name=self.name)

    async def _ask(self, action: str, **arguments: object) -> Any:
        return await ask_keeper(self._session, "runc", action=action, name=self.name, **arguments)
