"""The engine's side of the native launcher."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llenvs_ray.core.errors import JobError, MachineError, SnapshotError, StartError
from llenvs_ray.runtimes.base import Capture, Container, ContainerSpec, Origin
from llenvs_ray.runtimes.criu.dumping import DumpOptions
from llenvs_ray.runtimes.daemon.client import DaemonClient
from llenvs_ray.runtimes.daemon.node_daemon import RootSpec
from llenvs_ray.runtimes.launchers.base import Launcher, check_network, refuse_services
from llenvs_ray.runtimes.launchers.container import DaemonContainer
from llenvs_ray.runtimes.launchers.native.supervisor import NativeOptions, NativeSupervisor
from llenvs_ray.runtimes.podman.limits import delegated_cgroup
from llenvs_ray.runtimes.programs import which


@dataclass(frozen=True)
class NativeLauncher(Launcher):
    template: Callable[[DaemonClient, ContainerSpec], Awaitable[Path]]
    """Returns the folder of the OCI spec template that says what a container is like."""
    fallback: Launcher | None = None
    """Starts the containers that this launcher cannot, such as all on a node without overlays."""

    def check(self, daemon: DaemonClient) -> None:
        if self.fallback:
            self.fallback.check(daemon)
        elif why := daemon.why_no_layers:
            raise MachineError(f"`rootfs_mode` {daemon.settings.rootfs_mode} cannot work here: {why}. Try `sandbox`.")

    def why_no_layers(self) -> None:
        return None

    def why_no_memory(self) -> str | None:
        return None if _has_criu() else "CRIU is not installed; run `llenvs-ray setup`"

    def dumps_under_seccomp(self) -> bool:
        return not os.geteuid()  # CRIU suspends the filter while it works, which only the node's own root may do.

    async def start(self, daemon: DaemonClient, spec: ContainerSpec, origin: Origin | None) -> Container:
        check_network(spec)
        if not self.fallback:
            refuse_services(spec, "Apptainer")
            if spec.requires_seccomp:
                raise JobError("`seccomp` is `required`, but only Podman has a filter to give. Use podman or gvisor.")
            return await _launch(daemon, spec, origin, await self.template(daemon, spec))
        has_dump = bool(origin and origin[0].memory)
        if _can_start(daemon, spec):
            template = await self.template(daemon, spec)
            has_worked = template.with_suffix(".works")
            try:
                container = await _launch(daemon, spec, origin, template)
            except (StartError, SnapshotError):
                # A template that has never worked may depend on a setting of Podman's that an OCI spec does not hold.
                if has_dump or has_worked.exists():
                    raise
            else:
                has_worked.touch()
                return container
        if has_dump:
            raise SnapshotError("it takes slirp4netns to restore the processes of a task with a network")
        return await self.fallback.start(daemon, spec, origin)


@cache
def _has_criu() -> bool:
    return bool(which("criu"))


def _can_start(daemon: DaemonClient, spec: ContainerSpec) -> bool:
    if daemon.why_no_layers or (spec.task and spec.task.services):
        return False
    return not spec.network or spec.host_network or bool(which("slirp4netns"))


async def _launch(daemon: DaemonClient, spec: ContainerSpec, origin: Origin | None, template: Path) -> Container:
    capture, blobs = origin or (Capture(()), None)
    container = DaemonContainer(daemon, spec.image)
    is_dumped = (spec.may_be_dumped or capture.memory) and not spec.requires_seccomp
    options = NativeOptions(
        template=template,
        argv=spec.command,
        is_copy=bool(origin),
        private_network=spec.network and not spec.host_network,
        has_filter=not (os.geteuid() and is_dumped),
        cgroup_parent=delegated_cgroup(),
        dump=DumpOptions(spec.dump.tcp_established, spec.dump.tcp_close, spec.dump.file_locks),
        channel=(spec.channel, container.open_early_pipe(spec.channel)) if spec.channel else None,
        memory=capture.memory,
        blobs=blobs,
    )
    root = RootSpec(spec.image.id, capture.layers, blobs)
    await container.launch(NativeSupervisor, options, root, is_copy=bool(origin))
    return container
