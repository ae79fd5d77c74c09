"""One Apptainer container, as the engine sees it. The keeper does the work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llenvs_ray.core.blame import ContainerStatus
from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import RuntimeCallError, SnapshotError
from llenvs_ray.core.files import script_text
from llenvs_ray.runtimes.apptainer.launches import entering
from llenvs_ray.runtimes.base import (
    Capture,
    ContainerSpec,
    FilesDigest,
    HostHandle,
    NamespaceTarget,
    Pipe,
    users_script,
)
from llenvs_ray.runtimes.defaults import DEFAULT_PATH
from llenvs_ray.runtimes.fifos import piped
from llenvs_ray.runtimes.keeper.client import ask_keeper
from llenvs_ray.runtimes.overlay.roots import HOSTNAME
from llenvs_ray.runtimes.sessions import SOCKETS

NO_MEMORY = "Apptainer has snapshots of files only"


class ApptainerContainer:
    def __init__(self, session: str, name: str, spec: ContainerSpec) -> None:
        self.image, self._spec, self._session, self._name = spec.image, spec, session, name
        self._pid = 0

    async def start(self, origin: tuple[Capture, BlobStore] | None) -> None:
        layers, blobs = (origin[0].layers, origin[1]) if origin else ((), None)
        await self._keeper("mount", image=self.image.id, layers=layers, blobs=blobs, loopback=False)
        await self._launch(workdir="/" if origin else None)

    @property
    def host_handle(self) -> HostHandle:
        return HostHandle(self._name, self._pid if self._spec.own_pids else 0)

    async def attach(self, argv: Sequence[str]) -> Pipe:
        return await piped(SOCKETS / self._session, lambda ends: self._ask("execute", argv=list(argv), streams=ends))

    def terminal(self, argv: Sequence[str], *, tty: bool) -> list[str]:
        return entering(self._pid, SOCKETS / self._session / "scratch" / "containers" / self._name, argv)

    async def namespace_target(self) -> NamespaceTarget:
        return NamespaceTarget(self._session, self._name, self._pid, f"containers/{self._name}/config.json")

    async def digest_files(self, *, idle: bool, listing: bool = False) -> FilesDigest:
        return FilesDigest(*await self._keeper("digest_files", pid=self._watched(idle), listing=listing))

    async def capture(self, blobs: BlobStore, *, memory: bool, idle: bool) -> Capture:
        if memory:
            raise SnapshotError(NO_MEMORY)
        try:
            digest_files, layers = await self._keeper("capture", blobs=blobs, pid=self._watched(idle))
        except RuntimeCallError as error:
            raise SnapshotError(str(error)) from error
        return Capture(tuple(layers), digest_files=FilesDigest(*digest_files))

    async def export_checkpoint(self, archive: Path) -> None:
        await self._ask("export", archive=str(archive))

    async def restore_checkpoint(self, archive: Path, command: tuple[str, ...]) -> None:
        """Start again on the archive's files, with `command` as the first process."""
        await self._ask("replace_files", archive=str(archive))
        await self._launch(command, "/")

    async def status(self) -> ContainerStatus:
        status: ContainerStatus = await self._ask("status")
        return status

    async def remove(self) -> None:
        await self._ask("stop")
        await self._keeper("release")

    def _watched(self, idle: bool) -> int | None:
        return None if idle or not self._spec.own_pids else self._pid

    async def _launch(self, command: tuple[str, ...] = (), workdir: str | None = None) -> None:
        """A copy starts in /, because the start would make the image's directory again where a command removed it."""
        spec, first = self._spec, users_script() + script_text(__package__, "first.sh")
        place = spec.image.user or "0", workdir or spec.image.workdir
        self._pid = await self._ask(
            "start",
            argv=["bash", "-c", first, "first", *place, *(command or spec.command)],
            env={"PATH": DEFAULT_PATH, "TERM": "xterm", "HOSTNAME": HOSTNAME} | spec.image.env | spec.env,
            network="host" if spec.host_network else "private" if spec.network else "none",
            own_pids=spec.own_pids,
        )

    async def _ask(self, action: str, **arguments: object) -> Any:
        return await self._keeper("apptainer", action=action, **arguments)

    async def _keeper(self, method: str, **arguments: object) -> Any:
        return await ask_keeper(self._session, method, name=self._name, **arguments)
