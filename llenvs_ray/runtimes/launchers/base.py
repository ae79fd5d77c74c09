"""What a `LocalRuntime` needs from a launcher, and the checks that launchers share."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from llenvs_ray.core.errors import RuntimeCallError, SnapshotError, StartError, TaskError
from llenvs_ray.runtimes.base import Container, ContainerSpec, Origin
from llenvs_ray.runtimes.daemon.client import DaemonClient


class Launcher(Protocol):
    """Starts containers. A launcher runs in the engine's processes, has no state, and can be pickled."""

    def check(self, daemon: DaemonClient) -> None:
        """Raise an error that tells the user what to do, if the launcher cannot work in a session that just opened."""

    def why_no_layers(self) -> str | None:
        """Return why the launcher takes no snapshots of files alone, or None if it does."""

    def why_no_memory(self) -> str | None:
        """Return why the launcher cannot dump processes on this machine, or None if that is worth trying."""

    def dumps_under_seccomp(self) -> bool:
        """Return whether a container that is to be dumped is as confined as any other."""
        return True

    async def warm_up(self, daemon: DaemonClient, spec: ContainerSpec) -> None:
        """Do ahead of time what makes the first start of such a container slower than later ones."""
        return

    async def start(self, daemon: DaemonClient, spec: ContainerSpec, origin: Origin | None) -> Container:
        """Start a container, on the image alone or as a copy of a snapshot. Leave nothing behind if that fails."""


def check_network(spec: ContainerSpec) -> None:
    if spec.network and not spec.host_network and not os.access("/dev/net/tun", os.R_OK | os.W_OK) and os.geteuid():
        raise TaskError(
            "The task wants a network, and without root it takes access to /dev/net/tun to give it one. Ask for that "
            'access, set `share_host_network`, or set `network_mode = "no-network"` in task.toml.'
        )


@asynccontextmanager
async def removed_on_failure(container: Container, *, restoring: bool) -> AsyncIterator[None]:
    """Remove a container that does not start. While `restoring`, a failed call counts as a fault of the snapshot."""
    try:
        yield
    except BaseException as error:
        await container.remove()
        if isinstance(error, RuntimeCallError):
            raise SnapshotError(str(error)) if restoring else StartError(str(error)) from error
        raise
