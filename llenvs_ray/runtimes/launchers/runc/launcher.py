"""The engine's side of the runc launcher."""

import os
from dataclasses import dataclass
from pathlib import Path

from llenvs_ray.core.errors import SnapshotError, StartError
from llenvs_ray.runtimes.base import Capture, Container, ContainerSpec, Origin
from llenvs_ray.runtimes.daemon.client import DaemonClient
from llenvs_ray.runtimes.daemon.node_daemon import RootSpec
from llenvs_ray.runtimes.launchers.base import Launcher, check_network
from llenvs_ray.runtimes.launchers.container import DaemonContainer
from llenvs_ray.runtimes.launchers.podman.launcher import spec_template
from llenvs_ray.runtimes.launchers.runc.supervisor import RuncOptions, RuncSupervisor
from llenvs_ray.runtimes.podman.limits import resource_limits
from llenvs_ray.runtimes.programs import which


@dataclass(frozen=True)
class RuncLauncher:
    fallback: Launcher
    """Starts the containers that runc cannot: compose tasks, and any container on a node where runc does not work."""

    def check(self, daemon: DaemonClient) -> None:
        self.fallback.check(daemon)

    def why_no_layers(self) -> None:
        return None

    def why_no_memory(self) -> str | None:
        if os.geteuid():
            return "CRIU needs root"
        return next((f"{program} is not installed" for program in ("criu", "runc") if not which(program)), None)

    async def start(self, daemon: DaemonClient, spec: ContainerSpec, origin: Origin | None) -> Container:
        check_network(spec)
        has_dump = bool(origin and origin[0].memory)
        if _can_start(daemon, spec):
            template = await spec_template(daemon, spec)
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


def _can_start(daemon: DaemonClient, spec: ContainerSpec) -> bool:
    if daemon.why_no_layers or (spec.task and spec.task.services) or not which("runc"):
        return False
    return not spec.network or spec.host_network or bool(which("slirp4netns"))


async def _launch(daemon: DaemonClient, spec: ContainerSpec, origin: Origin | None, template: Path) -> Container:
    capture, blobs = origin or (Capture(()), None)
    private_network = spec.network and not spec.host_network
    # runc's own empty network comes back from a dump with `lo` down. A namespace that the daemon makes has it up.
    network_namespace = private_network or (not spec.network and os.geteuid() == 0)
    dump_flags = {"--tcp-established": spec.dump.tcp_established, "--file-locks": spec.dump.file_locks}
    options = RuncOptions(
        template=template,
        argv=spec.command,
        is_copy=bool(origin),
        private_network=private_network,
        limited=tuple(resource_limits(spec)),
        dump_flags=tuple(flag for flag, is_on in dump_flags.items() if is_on),
        tcp_close=spec.dump.tcp_close,
        memory=capture.memory,
        blobs=blobs,
    )
    root = RootSpec(spec.image.id, capture.layers, blobs, network_namespace)
    await (container := DaemonContainer(daemon, spec.image)).launch(RuncSupervisor, options, root, is_copy=bool(origin))
    return container
