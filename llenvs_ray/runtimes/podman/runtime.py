"""Podman as a `Runtime`. Containers run on roots that the keeper mounts, or on plain images where it cannot.

Podman has the images and decides what a container is like. Wherever it can, runc then starts them without it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import AsyncFileLock

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import MachineError, SnapshotError, StartError, TaskError
from llenvs_ray.core.ids import digest
from llenvs_ray.core.params import DEFAULT_PARAMS, EnvParams
from llenvs_ray.runtimes.base import CACHE_BYTES, Capture, Container, ContainerSpec, Image
from llenvs_ray.runtimes.keeper.session import open_session
from llenvs_ray.runtimes.keeper.settings import Settings
from llenvs_ray.runtimes.kept import KeptRuntime, check_network, starting
from llenvs_ray.runtimes.network_settings import NetworkSettings
from llenvs_ray.runtimes.overlay.roots import HOSTNAME
from llenvs_ray.runtimes.podman.client import Client, client_for
from llenvs_ray.runtimes.podman.command import Podman, podman
from llenvs_ray.runtimes.podman.container import PodmanContainer
from llenvs_ray.runtimes.podman.group import PodmanGroup
from llenvs_ray.runtimes.podman.images import LocalImages, name_of
from llenvs_ray.runtimes.podman.limits import resource_limits
from llenvs_ray.runtimes.programs import ulimits, which
from llenvs_ray.runtimes.runc.container import RuncContainer
from llenvs_ray.runtimes.sessions import LABEL
from llenvs_ray.runtimes.shelf import Description, Shelf, image_from
from llenvs_ray.tasks.images import ImageSource


def why_no_criu() -> str | None:
    if os.geteuid():
        return "CRIU needs root"
    return next((f"{program} is not installed" for program in ("criu", "runc") if not which(program)), None)


@dataclass(frozen=True, kw_only=True)
class PodmanRuntime(KeptRuntime):
    podman: Podman = podman

    @property
    def why_no_memory(self) -> str | None:
        return why_no_criu() or self.why_no_layers

    @property
    def local(self) -> LocalImages:
        return LocalImages(self._client, self.podman)

    async def image(self, source: ImageSource) -> Image:
        if not self.shelves:
            return image_from(await self.described(source))
        async with self.shelf.locked(source.identity):
            found = await self.described(source)
            await self.share(found["Id"])
            self.shelf.put(found, source)
        return image_from(found)

    async def described(self, source: ImageSource) -> Description:
        """A name means what it does on this node. A build is taken from the shelf, since each gives another image."""
        if source.reference and (found := await self.local.find(source.reference)):
            return found
        shelved = self.shelf.find(source.identity)
        found = shelved and await self.local.load(shelved["Id"], self.shelf.file(shelved["Id"]), name_of(source))
        return found or await self.local.ensure(source, self.site)

    async def share(self, image_id: str) -> None:
        if not self.shelf.file(image_id).exists():
            async with self.shelf.locked(image_id):
                if not self.shelf.file(image_id).exists():
                    await self.local.export(image_id, self.shelf.file(image_id))

    async def export_image(self, image: Image, archive: Path) -> None:
        await self.local.export(image.id, archive)

    async def earlier_image(self, image_id: str, archive: Path) -> Image | None:
        found = await self.local.load(image_id, archive if archive.exists() else self.shelf.file(image_id))
        return image_from(found) if found else None

    async def start(self, spec: ContainerSpec, origin: tuple[Capture, BlobStore] | None = None) -> Container:
        check_network(spec)
        if origin and (why := self.why_no_memory if origin[0].memory else self.why_no_layers):
            raise SnapshotError(why)
        name = self.new_name()
        if spec.task and spec.task.services:
            group = PodmanGroup(self._client, self.podman, name, spec, spec.task)
            async with starting(group, restoring=bool(origin)):
                await group.start(self.session, self._create)
            return group
        if not self.why_no_layers and (container := await self._start_directly(name, spec, origin)):
            return container
        if origin and origin[0].memory:
            raise SnapshotError("it takes slirp4netns to restore the processes of a task with a network")
        slower = PodmanContainer(self._client, self.podman, self.new_name(), spec)
        async with starting(slower, restoring=bool(origin)):
            await self._create(slower, spec, {}, origin)
            await slower.start()
            if origin:  # Podman makes this link at every start.
                await self._client.keeper("take_back", name=slower.name, path="./etc/mtab")
        return slower

    @property
    def _client(self) -> Client:
        return client_for(self.session)

    async def _start_directly(
        self, name: str, spec: ContainerSpec, origin: tuple[Capture, BlobStore] | None
    ) -> RuncContainer | None:
        """None where only Podman can do it, as with settings of its own that a spec does not hold."""
        if not which("runc") or (spec.network and not spec.host_network and not which("slirp4netns")):
            return None
        container, pattern = RuncContainer(self.session, self.podman, name, spec), await self._pattern(spec)
        try:
            async with starting(container, restoring=bool(origin)):
                await container.start(pattern, origin)
        except (StartError, SnapshotError):
            if pattern.with_suffix(".works").exists() or (origin and origin[0].memory):
                raise
            return None
        pattern.with_suffix(".works").touch()
        return container

    async def _pattern(self, spec: ContainerSpec) -> Path:
        request = self._request(replace(spec, command=()), self.scratch)
        pattern = self.scratch / "patterns" / digest(spec.image.id, request)
        if not pattern.exists():
            pattern.parent.mkdir(exist_ok=True)
            async with AsyncFileLock(pattern.with_suffix(".lock"), poll_interval=0.01):
                if not pattern.exists():
                    model = PodmanContainer(self._client, self.podman, self.new_name(), spec)
                    async with starting(model, restoring=False):
                        await self._create(model, spec, {})
                        await model.leave_pattern(pattern)
                    await model.remove()
        return pattern

    async def _create(
        self,
        container: PodmanContainer,
        spec: ContainerSpec,
        settings: dict[str, Any],
        origin: tuple[Capture, BlobStore] | None = None,
    ) -> None:
        root, (layers, blobs) = None, (origin[0].layers, origin[1]) if origin else ((), None)
        if self.why_no_layers:
            await self._client.keeper("load", image=spec.image.id)
        else:
            files = {"image": spec.image.id, "layers": layers, "blobs": blobs}
            root = Path(await self._client.keeper("mount", name=container.name, loopback=False, **files))
        # Podman would give a copy a working directory, and its user an entry in /etc/passwd, that a command removed.
        as_it_was = {"work_dir": "/", "create_working_dir": False, "manage_password": False} if origin else {}
        await container.create(self._request(spec, root) | settings | as_it_was)

    def _request(self, spec: ContainerSpec, root: Path | None) -> dict[str, Any]:
        if not spec.network:
            network = {"nsmode": "none"}
        elif spec.host_network:
            network = {"nsmode": "host"}
        else:
            # A user-mode network stack apiece: siblings cannot reach each other, and each copy keeps its address.
            if not (stack := next(filter(which, ("slirp4netns", "pasta")), None)):
                raise TaskError("The task wants a network, and it takes slirp4netns to give it one of its own.")
            network = {"nsmode": stack}
        if root:
            files = {"rootfs": str(root), "use_image_hosts": True, "selinux_opts": ["disable"]}
        else:
            files = {"image": spec.image.id, "image_volume_mode": "ignore", "healthconfig": {"Test": ["NONE"]}}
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


@contextmanager
def open_podman(params: EnvParams = DEFAULT_PARAMS, cache_bytes: int = CACHE_BYTES) -> Iterator[PodmanRuntime]:
    if not which("podman"):
        raise MachineError("Podman is not installed. Run `make setup`, or install it with your package manager.")
    shelf, site = Shelf(params.shared_images, "archive"), NetworkSettings.of(params)
    with open_session(Settings(podman, str(shelf.folder), cache_bytes=cache_bytes)) as (session, why_no_layers):
        yield PodmanRuntime(session=session, why_no_layers=why_no_layers, shelf=shelf, site=site)
