"""gVisor as a `Runtime`. A Podman session of its own gives it images, roots and a keeper."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from llenvs_ray.core.blame import ContainerStatus
from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import JobError, RuntimeCallError, SnapshotError, TaskError
from llenvs_ray.core.files import script_text
from llenvs_ray.core.params import DEFAULT_PARAMS, EnvParams
from llenvs_ray.runtimes.base import CACHE_BYTES, Capture, Container, ContainerSpec, HostHandle, Pipe, users_script
from llenvs_ray.runtimes.defaults import CAPABILITIES, DEFAULT_PATH
from llenvs_ray.runtimes.fifos import FifoPipe, piped
from llenvs_ray.runtimes.gvisor.sandboxes import runsc
from llenvs_ray.runtimes.kept import check_network, refuse_services, starting
from llenvs_ray.runtimes.overlay.roots import HOSTNAME
from llenvs_ray.runtimes.podman.client import client_for
from llenvs_ray.runtimes.podman.command import podman
from llenvs_ray.runtimes.podman.runtime import PodmanRuntime, open_podman
from llenvs_ray.runtimes.programs import ulimits, which
from llenvs_ray.runtimes.sessions import SOCKETS

NO_LAYERS = "gVisor has exact snapshots only"
_PRINT_STATS = 'for file in /proc/[0-9]*/stat; do read -r line <"$file" && echo "$line"; done'


def why_no_runsc() -> str | None:
    return None if which("runsc") else "gVisor's runsc is not installed"


class GvisorContainer:
    def __init__(self, session: str, name: str, spec: ContainerSpec) -> None:
        self.image, self._spec = spec.image, spec
        self._session, self._name, self._client = session, name, client_for(session)
        self._door = FifoPipe(SOCKETS / session)
        self._is_copy, self._attaches = False, 0
        self._prefix: tuple[str, ...] = ()
        self._capabilities: tuple[str, ...] = ()

    async def start(self, origin: tuple[Capture, BlobStore] | None) -> None:
        spec, self._is_copy = self._spec, bool(origin)
        memory, blobs = (origin[0].memory, origin[1]) if origin else (None, None)
        try:
            await self._client.keeper(
                "mount", name=self._name, image=spec.image.id, layers=(), blobs=None, loopback=spec.network
            )
            oci = _oci_spec(spec, SOCKETS / self._session / "scratch" / "containers" / self._name)
            streams = str(self._door.folder)
            await self._ask("start", spec=oci, network=spec.network, streams=streams, memory=memory, blobs=blobs)
        finally:
            self._door.handed_over()

    @property
    def host_handle(self) -> HostHandle:
        return HostHandle(self._name, 0, self.terminal(("bash", "-c", _PRINT_STATS), tty=False))

    async def attach(self, argv: Sequence[str]) -> Pipe:
        self._attaches += 1
        if self._attaches == 1:
            try:
                await self._door.write(b"" if self._is_copy else "\0".join([str(len(argv)), *argv, ""]).encode())
            except ConnectionError:
                raise RuntimeCallError("The sandbox's first process is gone.") from None
            return self._door
        process = {"argv": [*self._prefix, *argv], "capabilities": self._capabilities}
        return await piped(SOCKETS / self._session, lambda ends: self._ask("execute", streams=ends, **process))

    def terminal(self, argv: Sequence[str], *, tty: bool) -> list[str]:
        command = runsc(self._session, self._name, "exec", "--user=0:0", "--cwd=/", self._name[-8:], *argv)
        return podman("unshare", *command) if os.geteuid() else command

    async def namespace_target(self) -> None:
        return None

    def isolated(self, shows_tests: bool) -> "GvisorContainer":
        """A handle whose `attach` gives its process a `/tests` and a `/logs/verifier` of its own."""
        handle = copy.copy(self)
        handle._prefix = ("bash", "-c", script_text(__package__, "isolate.sh"), "llenvs-ray", "yes" * shows_tests)
        handle._capabilities = (*CAPABILITIES, "SYS_ADMIN")
        return handle

    async def digest_files(self, *, idle: bool, listing: bool = False) -> None:
        return None

    async def capture(self, blobs: BlobStore, *, memory: bool, idle: bool) -> Capture:
        if not memory:
            raise SnapshotError(NO_LAYERS)
        if self._attaches > 1:
            raise SnapshotError("a command killed the engine's process, and gVisor cannot restore what started since")
        try:
            return Capture((), await self._ask("checkpoint", blobs=blobs))
        except RuntimeCallError as error:
            raise SnapshotError(str(error)) from error

    async def status(self) -> ContainerStatus:
        status: ContainerStatus = await self._ask("status")
        return status

    async def remove(self) -> None:
        self._door.close()
        await self._ask("stop")
        await self._client.keeper("release", name=self._name)

    async def _ask(self, action: str, **arguments: object) -> Any:
        return await self._client.keeper("gvisor", action=action, name=self._name, **arguments)


@dataclass(frozen=True, kw_only=True)
class GvisorRuntime(PodmanRuntime):
    why_no_memory: ClassVar[None] = None

    async def start(self, spec: ContainerSpec, origin: tuple[Capture, BlobStore] | None = None) -> Container:
        refuse_services(spec, "gVisor")
        if spec.host_network:
            raise TaskError("gVisor cannot copy a sandbox on the host's network. Remove `share_host_network`.")
        if origin and not origin[0].memory:
            raise SnapshotError(NO_LAYERS)
        check_network(spec)
        container = GvisorContainer(self.session, self.new_name(), spec)
        async with starting(container, restoring=bool(origin)):
            await container.start(origin)
        return container


@contextmanager
def open_gvisor(params: EnvParams = DEFAULT_PARAMS, cache_bytes: int = CACHE_BYTES) -> Iterator[GvisorRuntime]:
    if why := why_no_runsc():
        raise JobError(f"`environment_type` gvisor cannot work here: {why}. Run `make setup`, or put it on PATH.")
    with open_podman(params, cache_bytes) as host:
        if host.why_no_layers:
            raise JobError(f"`environment_type` gvisor cannot work here: {host.why_no_layers}. Set LLENVS_RAY_SCRATCH.")
        yield GvisorRuntime(session=host.session, why_no_layers=NO_LAYERS, shelf=host.shelf, site=host.site)


def _oci_spec(spec: ContainerSpec, home: Path) -> dict[str, Any]:
    door = users_script() + script_text(__package__, "door.sh")
    # runsc of 2024 alters the requests that poll(2) is given. libevent, and so tmux, then spins unless it avoids poll.
    env = {"PATH": DEFAULT_PATH, "TERM": "xterm", "HOSTNAME": HOSTNAME, "EVENT_NOPOLL": "1"} | spec.image.env | spec.env
    capabilities, most_files = [f"CAP_{name}" for name in CAPABILITIES], ulimits()["nofile"]
    network = {"path": str(home / "net")} if spec.network else {}
    return {
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": {"path": str((home / "root").resolve())},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": ["bash", "-c", door, "door", spec.image.user or "0", *spec.command],
            "env": [f"{name}={value}" for name, value in env.items()],
            "cwd": spec.image.workdir,
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": most_files, "hard": most_files}],
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            {"destination": "/dev/shm", "type": "tmpfs", "source": "shm", "options": ["mode=1777"]},
        ],
        "linux": {
            "namespaces": [*({"type": kind} for kind in ("pid", "ipc", "uts", "mount")), {"type": "network", **network}]
        },
    }
