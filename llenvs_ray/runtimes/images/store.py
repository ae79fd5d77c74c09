"""The image store: a folder on shared storage, so that each image is made once and every node runs the same one.

An image is a file named by its id, in its provider's format. A small JSON record of the image is stored under its id,
and under the identity of each source that produced it.
"""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from llenvs_ray.core.errors import JobError, MachineError
from llenvs_ray.core.files import publish, staged
from llenvs_ray.core.locks import async_lease
from llenvs_ray.runtimes.base import Image
from llenvs_ray.runtimes.daemon.settings import DaemonSettings, ImageFormat
from llenvs_ray.tasks.images import Healthcheck, ImageSource, health_argv

FORMAT_VERSION = 1
type ImageRecord = dict[str, Any]
"""An image's `Id`, `Config` and `Healthcheck`, as Podman gives them."""


@dataclass(frozen=True)
class ImageStore:
    folder: Path
    format: ImageFormat

    @classmethod
    def of(cls, settings: DaemonSettings) -> Self:
        return cls(Path(settings.image_store), settings.image_format)

    def file(self, image_id: str) -> Path:
        return self.folder / f"{image_id}.{self.format}"

    def find(self, key: str) -> ImageRecord | None:
        """Look up an image by its id, or by a source's identity.

        Clusters purge old files, so a record whose image file is gone does not count.
        """
        record = self._record(key)
        try:
            found: ImageRecord = json.loads(record.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        except OSError as error:
            raise MachineError(f"Cannot read {record}: {error.strerror}. Check `image_store`.") from None
        if found["format_version"] > FORMAT_VERSION:
            raise JobError(f"{record} has format {found['format_version']}. Upgrade llenvs-ray to read it.")
        return found if self.file(found["Id"]).exists() else None

    def put(self, found: ImageRecord, source: ImageSource | None = None) -> None:
        content = {"format_version": FORMAT_VERSION} | {key: found.get(key) for key in ("Id", "Config", "Healthcheck")}
        for key in [found["Id"], source.identity] if source else [found["Id"]]:
            with self._writing(), staged(self.folder) as file:
                file.write_text(json.dumps(content))
                publish(file, self._record(key))

    @asynccontextmanager
    async def locked(self, key: str) -> AsyncIterator[None]:
        """Hold a lock on `key` against every process on every node."""
        lock = async_lease(self.folder / f".{key}.lease")
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            await lock.acquire()
        try:
            with self._writing():
                yield
        finally:
            await lock.release()

    def _record(self, key: str) -> Path:
        return self.folder / f"{key}.{self.format}.json"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MachineError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another `image_store`."
            ) from None


def image_from(found: ImageRecord, workdir: str = "/") -> Image:
    config, health = found.get("Config") or {}, found.get("Healthcheck") or {}
    return Image(
        id=found["Id"],
        env={name: value for name, _, value in (item.partition("=") for item in config.get("Env") or ())},
        user=config.get("User") or "",
        workdir=config.get("WorkingDir") or workdir,
        entrypoint=tuple(config.get("Entrypoint") or ()),
        command=tuple(config.get("Cmd") or ()),
        healthcheck=Healthcheck(
            health_argv(health.get("Test")),
            interval=health.get("Interval", 0) / 1e9 or 30,
            timeout=health.get("Timeout", 0) / 1e9 or 30,
            start_period=health.get("StartPeriod", 0) / 1e9,
            retries=health.get("Retries") or 3,
        ),
        size=found.get("Size") or 0,
    )
