"""Podman as a `Runtime`. Containers run on roots that the keeper mounts, or on plain images where it cannot."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from llenvs_ray.core.blobs import Blobs
from llenvs_ray.core.errors import RuntimeCallError, SnapshotError, StartError, TaskError
from llenvs_ray.runtimes.base import Capture, Container, ContainerSpec, Image
from llenvs_ray.runtimes.overlay.roots import HOSTNAME
from llenvs_ray.runtimes.podman.client import Client, client_for
from llenvs_ray.runtimes.podman.command import ulimits, which
from llenvs_ray.runtimes.podman.container import PodmanContainer
from llenvs_ray.runtimes.podman.group import PodmanGroup
from llenvs_ray.runtimes.podman.images import earlier_image, ensure_image, export_image
from llenvs_ray.runtimes.podman.limits import resource_limits
from llenvs_ray.runtimes.sessions import LABEL, SOCKETS
from llenvs_ray.tasks.images import ImageSource


def why_no_criu() -> str | None:
    if os.geteuid():
        return "CRIU needs root"
    return next((f"{program} is not installed" for program in ("criu", "runc") if not which(program)), None)


def check_network(spec: ContainerSpec) -> None:
    if spec.network and not os.access("/dev/net/tun", os.R_OK | os.W_OK) and os.geteuid():
        raise TaskError(
            "The task wants a network, and without root it takes access to /dev/net/tun to give it one. "
            'Ask for that access, or set `network_mode = "no-network"` in task.toml.'
        )


@asynccontextmanager
async def starting(container: Container, *, restoring: bool) -> AsyncIterator[None]:
    """Removes a container that does not come up. A failed call is laid on the snapshot, where there is one."""
    try:
        yield
    except BaseException as error:
        await container.remove()
        if isinstance(error, RuntimeCallError):
            raise SnapshotError(str(error)) if restoring else StartError(str(error)) from error
        raise


@dataclass(frozen=True)
class PodmanRuntime:
    session: str
    why_no_layers: str | None
    owner: str = "main"

    builds_images: ClassVar[bool] = True

    @property
    def why_no_memory(self) -> str | None:
        return why_no_criu() or self.why_no_layers

    @property
    def short_folder(self) -> Path:
        return SOCKETS / self.session

    @property
    def scratch(self) -> Path:
        return self.short_folder / "scratch"

    async def image(self, source: ImageSource) -> Image:
        return await ensure_image(self._client, source)

    async def export_image(self, image: Image, archive: Path) -> None:
        await export_image(self._client, image, archive)

    async def earlier_image(self, image_id: str, archive: Path) -> Image | None:
        return await earlier_image(self._client, image_id, archive)

    async def start(self, spec: ContainerSpec, origin: tuple[Capture, Blobs] | None = None) -> Container:
        check_network(spec)
        if origin and (why := self.why_no_memory if origin[0].memory else self.why_no_layers):
            raise SnapshotError(why)
        name = self.new_name()
        if spec.task and spec.task.services:
            group = PodmanGroup(self._client, name, spec, spec.task)
            async with starting(group, restoring=bool(origin)):
                await group.start(self.session, self._create)
            return group
        container = PodmanContainer(self._client, name, spec)
        async with starting(container, restoring=bool(origin)):
            await self._create(container, spec, {}, origin)
            if origin and origin[0].memory:
                await container.restore(origin[0].memory, origin[1])
            else:
                await container.start()
        return container

    def new_name(self) -> str:
        return f"{self.session}-{self.owner}-{secrets.token_hex(4)}"

    def owned_by(self, owner: str) -> Self:
        return replace(self, owner=owner)

    async def reap(self, owner: str) -> None:
        await self._client.keeper("reap", prefix=f"{self.session}-{owner}-")

    @property
    def _client(self) -> Client:
        return client_for(self.session)

    def _has_own_loopback(self, spec: ContainerSpec) -> bool:
        """Podman's empty network comes back from a dump with `lo` down. One that we made has it up beforehand."""
        return not spec.network and not self.why_no_memory

    async def _create(
        self,
        container: PodmanContainer,
        spec: ContainerSpec,
        settings: dict[str, Any],
        origin: tuple[Capture, Blobs] | None = None,
    ) -> None:
        root = None if self.why_no_layers else await self._mount(container.name, spec, origin)
        # runc takes no comma in a namespace's path, and this way to the container's folder has none.
        home = self.scratch / "containers" / container.name
        await container.create(self._request(spec, root, home) | settings, [root.parent, home] if root else [])

    async def _mount(self, name: str, spec: ContainerSpec, origin: tuple[Capture, Blobs] | None) -> Path:
        layers, blobs = (origin[0].layers, origin[1]) if origin else ((), None)
        loopback = self._has_own_loopback(spec)
        root = await self._client.keeper(
            "mount", name=name, image=spec.image.id, layers=layers, blobs=blobs, loopback=loopback
        )
        return Path(root)

    def _request(self, spec: ContainerSpec, root: Path | None, home: Path) -> dict[str, Any]:
        if root and self._has_own_loopback(spec):
            network = {"nsmode": "path", "value": str(home / "net")}
        elif not spec.network:
            network = {"nsmode": "none"}
        else:
            # A user-mode network stack apiece: siblings cannot reach each other, and each copy keeps its address.
            network = {"nsmode": "slirp4netns" if which("slirp4netns") else "private"}
        if root:
            files = {"rootfs": str(root), "use_image_hosts": True, "selinux_opts": ["disable"]}
        else:
            files = {"image": spec.image.id, "image_volume_mode": "ignore", "health_config": {"Test": ["NONE"]}}
        return files | {
            "labels": {LABEL: self.session},
            "entrypoint": spec.command[:1],
            "command": spec.command[1:],
            "env": spec.image.env | spec.env,
            "httpproxy": False,
            "user": spec.image.user,
            "work_dir": spec.image.workdir,
            "create_working_dir": True,
            "hostname": HOSTNAME,
            "netns": network,
            "systemd": "false",
            "log_configuration": {"driver": "none"},
            "r_limits": [{"type": name, "soft": value, "hard": value} for name, value in ulimits().items()],
            "resource_limits": resource_limits(spec),
        }
