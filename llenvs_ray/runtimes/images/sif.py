"""Apptainer's SIF files, in the shared image store. Podman is needed only to build one from a Dockerfile."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from llenvs_ray.core.errors import BuildError, MachineError, RuntimeCallError
from llenvs_ray.core.files import publish, staged
from llenvs_ray.runtimes.base import Image
from llenvs_ray.runtimes.daemon.client import DaemonClient
from llenvs_ray.runtimes.daemon.session import open_session
from llenvs_ray.runtimes.daemon.settings import DaemonSettings
from llenvs_ray.runtimes.images import sif_files
from llenvs_ray.runtimes.images.podman import PodmanImages
from llenvs_ray.runtimes.images.podman_store import qualified
from llenvs_ray.runtimes.images.store import ImageRecord, ImageStore, image_from
from llenvs_ray.runtimes.network_settings import NetworkSettings
from llenvs_ray.runtimes.programs import which
from llenvs_ray.tasks.images import ImageSource

_DEFAULT_WORKDIR = "/app"


class SifImages:
    def __init__(self, daemon: DaemonClient, network: NetworkSettings) -> None:
        self._daemon, self._store, self._network = daemon, ImageStore.of(daemon.settings), network

    @staticmethod
    def daemon_settings(image_store: Path) -> DaemonSettings:
        if why := _why_no_apptainer():
            raise MachineError(f"`environment_type` apptainer-hpc cannot work here: {why}.")
        return DaemonSettings(None, str(image_store), "sif")

    async def get(self, source: ImageSource, *, update_store: bool) -> Image:
        may_be_stale = update_store and source.reference and which("podman")
        if not (found := self._store.find(source.identity)) or may_be_stale:
            async with self._store.locked(source.identity):
                if not (found := self._store.find(source.identity)) or may_be_stale:
                    try:
                        found = await (self._convert(source, found) if which("podman") else self._pull(source))
                    except RuntimeCallError as error:
                        raise BuildError(f"Cannot make a SIF of {source.name}: {error}") from None
                    self._store.put(found, source)
        return image_from(found, _DEFAULT_WORKDIR)

    async def find_by_id(self, image_id: str, archive: Path) -> Image | None:
        return image_from(found, _DEFAULT_WORKDIR) if (found := self._store.find(image_id)) else None

    async def share(self, image_id: str) -> None:
        """Every SIF file is on shared storage already."""

    async def export(self, image_id: str, archive: Path) -> None:
        """Another machine needs no archive, only the SIF file from the image store."""

    async def _convert(self, source: ImageSource, stored: ImageRecord | None) -> ImageRecord:
        """Have Podman find, pull or build the image, and make a SIF file of it."""
        async with self._podman_images() as podman:
            if stored and not await podman.local.find(source.reference or ""):
                return stored
            found = await podman.get_record(source)
            if not (sif := self._store.file(found["Id"])).exists():
                with staged(self._store.folder) as file:
                    await podman.daemon.call(sif_files.convert_image, found["Id"], file)
                    publish(file, sif)
        return found

    async def _pull(self, source: ImageSource) -> ImageRecord:
        if not source.reference or source.reference.startswith("localhost/"):
            raise BuildError(
                f"It takes Podman to make the image of {source.name}. Run `llenvs-ray prepare` "
                f"on a machine that has it, and bring the files of its `image_store` to {self._store.folder}."
            )
        with staged(self._store.folder) as file:
            config = await self._daemon.call(sif_files.pull_image, f"docker://{qualified(source.reference)}", file)
            with file.open("rb") as content:
                image_id = (await asyncio.to_thread(hashlib.file_digest, content, "sha256")).hexdigest()
            publish(file, self._store.file(image_id))
        return {"Id": image_id, "Config": config, "Healthcheck": config.get("Healthcheck")}

    @asynccontextmanager
    async def _podman_images(self) -> AsyncIterator[PodmanImages]:
        """Open a second session, because only a daemon in Podman's user namespace can read Podman's images."""
        session = open_session(PodmanImages.daemon_settings(self._store.folder))
        with ExitStack() as stack:
            yield PodmanImages(await asyncio.to_thread(stack.enter_context, session), self._network)


def _why_no_apptainer() -> str | None:
    if not which("apptainer"):
        return "Apptainer is not installed, or not on PATH"
    if not os.geteuid():
        return "it would not confine the containers of root, so run it as an ordinary user"
    try:
        return "this Apptainer is older than 1.1" if sif_files.apptainer_version() < (1, 1) else None
    except RuntimeCallError as error:
        return f"Apptainer does not work: {error}"
