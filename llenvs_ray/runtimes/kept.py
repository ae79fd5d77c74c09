"""What the runtimes that have a keeper share."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from llenvs_ray.core.errors import RuntimeCallError, SnapshotError, StartError, TaskError
from llenvs_ray.runtimes.base import Container, ContainerSpec
from llenvs_ray.runtimes.keeper.client import ask_keeper
from llenvs_ray.runtimes.network_settings import NetworkSettings
from llenvs_ray.runtimes.sessions import SOCKETS
from llenvs_ray.runtimes.shelf import Shelf


@dataclass(frozen=True, kw_only=True)
class KeptRuntime:
    session: str
    why_no_layers: str | None
    shelf: Shelf
    site: NetworkSettings
    shelves: bool = False
    owner: str = "main"

    builds_images: ClassVar[bool] = True

    @property
    def short_folder(self) -> Path:
        return SOCKETS / self.session

    @property
    def scratch(self) -> Path:
        return self.short_folder / "scratch"

    def shelving(self) -> Self:
        return replace(self, shelves=True)

    def new_name(self) -> str:
        return f"{self.session}-{self.owner}-{secrets.token_hex(4)}"

    async def disk_usage(self) -> dict[str, tuple[int, int]]:
        return {name: (size, inodes) for name, (size, inodes) in (await ask_keeper(self.session, "disk_usage")).items()}

    def owned_by(self, owner: str) -> Self:
        return replace(self, owner=owner)

    async def reap(self, owner: str) -> None:
        await ask_keeper(self.session, "reap", prefix=f"{self.session}-{owner}-")


def check_network(spec: ContainerSpec) -> None:
    if spec.network and not spec.host_network and not os.access("/dev/net/tun", os.R_OK | os.W_OK) and os.geteuid():
        raise TaskError(
            "The task wants a network, and without root it takes access to /dev/net/tun to give it one. Ask for that "
            'access, set `share_host_network`, or set `network_mode = "no-network"` in task.toml.'
        )


def refuse_services(spec: ContainerSpec, who: str) -> None:
    if spec.task and spec.task.services:
        raise TaskError(f"Task {spec.task.key.name} has several containers, which {who} cannot run. Use podman.")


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
