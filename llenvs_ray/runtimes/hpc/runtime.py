"""podman-hpc as a `Runtime`. Containers stand on the squashed image, so a compute node loads and builds nothing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from llenvs_ray.core.errors import BuildError, RuntimeCallError
from llenvs_ray.core.files import staged
from llenvs_ray.core.params import DEFAULT_PARAMS, EnvParams
from llenvs_ray.runtimes.base import CACHE_BYTES, Image
from llenvs_ray.runtimes.deadlines import in_thread
from llenvs_ray.runtimes.hpc.discovery import discover
from llenvs_ray.runtimes.hpc.migration import migrate
from llenvs_ray.runtimes.keeper.session import open_session
from llenvs_ray.runtimes.keeper.settings import Settings
from llenvs_ray.runtimes.network_settings import NetworkSettings
from llenvs_ray.runtimes.podman.command import podman
from llenvs_ray.runtimes.podman.images import LocalImages
from llenvs_ray.runtimes.podman.runtime import PodmanRuntime
from llenvs_ray.runtimes.programs import output_of
from llenvs_ray.runtimes.shelf import Description, Shelf, image_from
from llenvs_ray.tasks.images import ImageSource

_LOCAL_NAME = re.compile(r"localhost/.+|[0-9a-f]{64}")


@dataclass(frozen=True, kw_only=True)
class HpcRuntime(PodmanRuntime):
    @property
    def local(self) -> LocalImages:
        return LocalImages(self._client, discover().builder)

    async def image(self, source: ImageSource) -> Image:
        if (found := self.shelf.find(source.identity)) and not (self.shelves and source.reference):
            return image_from(found)
        async with self.shelf.locked(source.identity):
            found = self.shelf.find(source.identity)
            if not found or (source.reference and await self.local.find(source.reference)):
                await self._borrow_bases(source)
                found = await self._shelve(await self.local.ensure(source, self.site), source)
        return image_from(found)

    async def share(self, image_id: str) -> None:
        pass

    async def earlier_image(self, image_id: str, archive: Path) -> Image | None:
        if not (found := self.shelf.find(image_id)) and (found := await self.local.load(image_id, archive)):
            async with self.shelf.locked(image_id):
                await self._shelve(found)
        return image_from(found) if found else None

    async def _shelve(self, found: Description, source: ImageSource | None = None) -> Description:
        squashed = await migrate(discover(), found["Id"], self.scratch)
        with staged(self.shelf.folder) as link:
            link.symlink_to(squashed)
            link.replace(self.shelf.file(found["Id"]))
        self.shelf.put(found, source)
        return found

    async def _borrow_bases(self, source: ImageSource) -> None:
        """An image that the user built with plain Podman is in another store."""
        for name in filter(_LOCAL_NAME.fullmatch, source.bases()):
            async with self.shelf.locked("borrowing"):
                has_layers = await self.local.has_layers(name) or await in_thread(self._borrow, name)
            # If it is nowhere at all, the build names it.
            if not has_layers and source.context and await self.local.find(name):
                raise BuildError(
                    f"This node has the image {name} only in squashed form, which Podman cannot build on. Run "
                    "`prepare` on the node that made it, or with a new SQUASH_DIR and `image_store`."
                )

    def _borrow(self, name: str) -> bool:
        """True if podman-hpc's store on this node now has its layers."""
        with staged(self.scratch) as archive, suppress(RuntimeCallError):
            output_of(podman("save", f"--output={archive}", name))
            output_of(discover().builder("load", f"--input={archive}"))
            return True
        return False


@contextmanager
def open_hpc(params: EnvParams = DEFAULT_PARAMS, cache_bytes: int = CACHE_BYTES) -> Iterator[HpcRuntime]:
    command, shelf, site = discover().podman, Shelf(params.shared_images, "squash"), NetworkSettings.of(params)
    with open_session(Settings(command, str(shelf.folder), "squash", cache_bytes=cache_bytes)) as (session, why_not):
        yield HpcRuntime(session=session, why_no_layers=why_not, shelf=shelf, site=site, podman=command)
