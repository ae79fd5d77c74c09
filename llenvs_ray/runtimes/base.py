"""What the engine needs of a container runtime. It speaks of layers, never of a runtime's own images of a state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from llenvs_ray.core.blame import ContainerStatus
from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.files import script_text

if TYPE_CHECKING:  # The node daemon imports this module, and must not load pydantic or Harbor.
    from llenvs_ray.core.params import HarborSnapshotOptions
    from llenvs_ray.tasks.images import Healthcheck, ImageSource
    from llenvs_ray.tasks.task import Task

NOT_OUR_RUNTIME = "Harbor's environments have no snapshots"
SEVERAL_CONTAINERS = "a compose task has no snapshots"
CACHE_BYTES = 20 * 10**9
"""How much of unpacked snapshots a node keeps that no container stands on, unless a job says otherwise."""


@dataclass(frozen=True)
class Image:
    id: str
    env: dict[str, str] = field(default_factory=dict)
    user: str = ""
    workdir: str = "/"
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None


def _default_dump_options() -> HarborSnapshotOptions:
    from llenvs_ray.core.params import HarborSnapshotOptions

    return HarborSnapshotOptions()


@dataclass(frozen=True)
class ContainerSpec:
    image: Image
    command: tuple[str, ...]
    """The first process, run as the image's user in the image's directory."""
    env: dict[str, str] = field(default_factory=dict)
    network: bool = False
    host_network: bool = False
    """That network is the host's own."""
    own_pids: bool = True
    """It has a PID namespace. Only Apptainer can do without."""
    cpus: float | None = None
    memory_mb: int | None = None
    dump: HarborSnapshotOptions = field(default_factory=_default_dump_options)
    task: Task | None = None
    sidecars: dict[str, ContainerSpec] = field(default_factory=dict)
    """The task's other services, by name."""


class FilesDigest(NamedTuple):
    """Of a container's files."""

    digest: str
    """Leaves out their times. It starts with the name of the way that it was taken, and a colon."""
    stamp: str
    """Within one container, it differs after any change at all."""
    sketch: str | None = None
    """Of `listing`, to store in its place."""
    listing: dict[str, str] | None = None
    """A digest for each path that differs from the image. A runtime gives it only on request."""


@dataclass(frozen=True)
class Capture:
    """A container at one instant, as names of blobs."""

    layers: tuple[str, ...]
    """Changes to the image's files, oldest first. A plus joins the blobs of one."""
    memory: str | None = None
    """Its processes, which are only valid on exactly those layers."""
    digest_files: FilesDigest | None = field(default=None, compare=False)
    """Where taking it gave one at no cost."""

    @property
    def blobs(self) -> list[str]:
        return [name for part in (*self.layers, self.memory) if part for name in part.split("+")]


type Origin = tuple[Capture, BlobStore]
"""A snapshot to start a copy from, and the store that holds its blobs."""


class HostHandle(NamedTuple):
    """How to find a container from outside."""

    name: str
    """Its folders in `Runtime.disk_usage` start with this."""
    pid: int = 0
    """The id of its first process on this machine. It is 0 where the kernel does not show its processes apart."""
    stats_command: Sequence[str] = ()
    """Where it has a kernel of its own, a command for this machine that prints each process's `/proc/PID/stat`."""


class NamespaceTarget(NamedTuple):
    """What the keeper needs to start a process in a running container by itself."""

    session: str
    name: str
    pid: int
    """Of its first process."""
    spec_file: str
    """Its OCI spec, or as much of one as the runtime has."""


def users_script() -> str:
    return script_text(__package__, "users.sh")


class Pipe(Protocol):
    """The standard streams of a process in a container."""

    async def read(self) -> tuple[int, bytes]:
        """The next chunk of output and its stream, 1 or 2. Raises `EOFError` once the process is gone."""

    async def write(self, data: bytes) -> None:
        """Raises `ConnectionError` once the process is gone."""

    def close(self) -> None: ...


class Container(Protocol):
    image: Image
    """The spec's, with whatever the runtime only learns by starting it."""

    @property
    def host_handle(self) -> HostHandle | None:
        """None where the runtime is not the engine's own, and so may run it on another machine."""

    async def attach(self, argv: Sequence[str]) -> Pipe:
        """Start a process as root.

        It is no part of a capture, or else a copy's first attach reaches it again, and starts it anew when it exits
        with status 76.
        """

    def terminal(self, argv: Sequence[str], *, tty: bool) -> list[str]:
        """A command for this machine that runs `argv` as root, on the caller's own standard streams."""

    async def namespace_target(self) -> NamespaceTarget | None:
        """None where its processes are not this node's own."""

    async def digest_files(self, *, idle: bool, listing: bool = False) -> FilesDigest | None:
        """None where the files cannot be read from outside."""

    async def capture(self, blobs: BlobStore, *, memory: bool, idle: bool) -> Capture:
        """Store what changed since the last capture, and leave the container running as it was.

        `idle` promises that no process can write meanwhile. Raises `SnapshotError` if nothing was captured.
        """

    async def status(self) -> ContainerStatus: ...

    async def remove(self) -> None: ...


class Runtime(Protocol):
    """A handle that can be pickled, for use by any process on the node that opened it."""

    @property
    def builds_images(self) -> bool:
        """False where an image is only built as its container starts, out of the engine's sight."""

    @property
    def why_no_layers(self) -> str | None:
        """Why files cannot be captured here, or None if they can."""

    @property
    def why_no_memory(self) -> str | None:
        """Why processes cannot be captured here, or None if that is worth trying."""

    @property
    def short_folder(self) -> Path:
        """A private folder on this node that goes when the runtime does, with a path short enough for sockets."""

    @property
    def scratch(self) -> Path:
        """The like, for large files."""

    async def image(self, source: ImageSource) -> Image:
        """Find, pull or build an image, once per content."""

    def shelving(self) -> Runtime:
        """A handle whose `image` also brings the shared image store up to date."""

    async def share(self, image_id: str) -> None:
        """Make an image of this node's one that other nodes can start."""

    async def export_image(self, image: Image, archive: Path) -> None: ...

    async def earlier_image(self, image_id: str, archive: Path) -> Image | None:
        """The image with that id, from this machine or else from its export, if either has it."""

    async def start(self, spec: ContainerSpec, origin: Origin | None = None) -> Container:
        """Start a container, on the image alone or as a copy of a capture."""

    async def disk_usage(self) -> dict[str, tuple[int, int]]:
        """The bytes and the inodes that each container's folder holds on the scratch disk."""

    def owned_by(self, owner: str) -> Runtime:
        """A handle whose containers `reap(owner)` removes."""

    async def reap(self, owner: str) -> None:
        """Remove the containers of an owner that died."""
