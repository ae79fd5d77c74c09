"""Apptainer as a `Runtime`. Podman is only needed where an image is made, and there only for a Dockerfile."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import BuildError, MachineError, RuntimeCallError, SnapshotError
from llenvs_ray.core.files import publish, staged
from llenvs_ray.core.params import DEFAULT_PARAMS, EnvParams
from llenvs_ray.runtimes.apptainer.container import NO_MEMORY, ApptainerContainer
from llenvs_ray.runtimes.apptainer.sif import version
from llenvs_ray.runtimes.base import CACHE_BYTES, Capture, Container, ContainerSpec, Image
from llenvs_ray.runtimes.keeper.client import ask_keeper
from llenvs_ray.runtimes.keeper.session import open_session
from llenvs_ray.runtimes.keeper.settings import Settings
from llenvs_ray.runtimes.kept import KeptRuntime, check_network, refuse_services, starting
from llenvs_ray.runtimes.network_settings import NetworkSettings
from llenvs_ray.runtimes.podman.images import qualified
from llenvs_ray.runtimes.podman.runtime import PodmanRuntime, open_podman
from llenvs_ray.runtimes.programs import which
from llenvs_ray.runtimes.shelf import Description, Shelf, image_from
from llenvs_ray.tasks.images import ImageSource

_WORKDIR = "/app"
"""For an image that declares none."""


def why_no_apptainer() -> str | None:
    if not which("apptainer"):
        return "Apptainer is not installed, or not on PATH"
    if not os.geteuid():
        return "it would not confine the containers of root, so run it as an ordinary user"
    try:
        return "this Apptainer is older than 1.1" if version() < (1, 1) else None
    except RuntimeCallError as error:
        return f"Apptainer does not work: {error}"


@dataclass(frozen=True, kw_only=True)
class ApptainerRuntime(KeptRuntime):
    why_no_memory: ClassVar[str] = NO_MEMORY

    async def image(self, source: ImageSource) -> Image:
        may_be_stale = self.shelves and source.reference and which("podman")
        if not (found := self.shelf.find(source.identity)) or may_be_stale:
            async with self.shelf.locked(source.identity):
                if not (found := self.shelf.find(source.identity)) or may_be_stale:
                    try:
                        found = await (self._convert(source, found) if which("podman") else self._pull(source))
                    except RuntimeCallError as error:
                        raise BuildError(f"Cannot make a SIF of {source.name}: {error}") from None
                    self.shelf.put(found, source)
        return image_from(found, _WORKDIR)

    async def share(self, image_id: str) -> None:
        pass

    async def export_image(self, image: Image, archive: Path) -> None:
        """Its file in the image store serves another machine."""

    async def earlier_image(self, image_id: str, archive: Path) -> Image | None:
        return image_from(found, _WORKDIR) if (found := self.shelf.find(image_id)) else None

    async def start(self, spec: ContainerSpec, origin: tuple[Capture, BlobStore] | None = None) -> Container:
        refuse_services(spec, "Apptainer")
        check_network(spec)
        if origin and origin[0].memory:
            raise SnapshotError(NO_MEMORY)
        container = ApptainerContainer(self.session, self.new_name(), spec)
        async with starting(container, restoring=bool(origin)):
            await container.start(origin)
        return container

    async def _convert(self, source: ImageSource, shelved: Description | None) -> Description:
        async with self._podman() as podman:
            if shelved and not await podman.local.find(source.reference or ""):
                return shelved
            found = await podman.described(source)
            if not (sif := self.shelf.file(found["Id"])).exists():
                with staged(self.shelf.folder) as file:
                    await ask_keeper(podman.session, "make_sif", image=found["Id"], target=str(file))
                    publish(file, sif)
        return found

    async def _pull(self, source: ImageSource) -> Description:
        if not source.reference or source.reference.startswith("localhost/"):
            raise BuildError(
                f"It takes Podman to make the image of {source.name}. Run `llenvs-ray prepare` "
                f"on a machine that has it, and bring the files of its `image_store` to {self.shelf.folder}."
            )
        address = f"docker://{qualified(source.reference)}"
        with staged(self.shelf.folder) as file:
            config = await ask_keeper(self.session, "apptainer", action="pull", address=address, target=str(file))
            with file.open("rb") as content:
                image_id = (await asyncio.to_thread(hashlib.file_digest, content, "sha256")).hexdigest()
            publish(file, self.shelf.file(image_id))
        return {"Id": image_id, "Config": config, "Healthcheck": config.get("Healthcheck")}

    @asynccontextmanager
    async def _podman(self) -> AsyncIterator[PodmanRuntime]:
        with ExitStack() as stack:
            params = EnvParams(image_store=self.shelf.folder)
            yield replace(await asyncio.to_thread(stack.enter_context, open_podman(params)), site=self.site)


@contextmanager
def open_apptainer(params: EnvParams = DEFAULT_PARAMS, cache_bytes: int = CACHE_BYTES) -> Iterator[ApptainerRuntime]:
    if why := why_no_apptainer():
        raise MachineError(f"`environment_type` apptainer-hpc cannot work here: {why}.")
    shelf, site = Shelf(params.shared_images, "sif"), NetworkSettings.of(params)
    with open_session(Settings(None, str(shelf.folder), "sif", params.rootfs_mode, cache_bytes)) as (session, why_not):
        if why_not:
            raise MachineError(f"`rootfs_mode` {params.rootfs_mode} cannot work here: {why_not}. Try `sandbox`.")
        yield ApptainerRuntime(session=session, why_no_layers=None, shelf=shelf, site=site)
