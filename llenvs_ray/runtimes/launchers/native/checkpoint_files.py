"""An Apptainer container's whole root as one plain tar file, for `export_checkpoint` and `restore_checkpoint`."""

import shutil
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.core.files import publish, staged
from llenvs_ray.runtimes.base import Container
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.daemon.supervisor import Launched
from llenvs_ray.runtimes.launchers.container import DaemonContainer
from llenvs_ray.runtimes.launchers.native.supervisor import NativeSupervisor
from llenvs_ray.runtimes.programs import output_of
from llenvs_ray.runtimes.rootfs.archives import TAR

FORMAT_VERSION = 1
_COMMENT = f"llenvs-ray checkpoint {FORMAT_VERSION}"


@dataclass(frozen=True)
class CheckpointFiles:
    container: DaemonContainer

    @classmethod
    def of(cls, container: Container) -> Self | None:
        """Return None if the container is not from an Apptainer image."""
        if isinstance(container, DaemonContainer) and container.supervisor_type is NativeSupervisor:
            return cls(container) if container.daemon.settings.image_format == "sif" else None
        return None

    async def export_checkpoint(self, archive: Path) -> None:
        await self.container.daemon.call(_export, self.container.name, archive)

    async def restore_checkpoint(self, archive: Path, command: Sequence[str]) -> None:
        """Start the container again on the archive's files, with `command` as its first process."""
        self.container.launched = await self.container.daemon.call(_restore, self.container.name, archive, command)


def _export(daemon: NodeDaemon, name: str, archive: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with daemon.supervisor(name) as supervisor, staged(archive.parent) as file:
        options = ("--format=posix", f"--pax-option=comment={_COMMENT}", "--sparse")
        output_of([*TAR, "-c", *options, "-C", str(supervisor.folder / "root"), "-f", str(file), "."])
        publish(file, archive)


def _restore(daemon: NodeDaemon, name: str, archive: Path, command: Sequence[str]) -> Launched:
    """The container is only stopped once the archive has been unpacked, so a bad archive does it no harm."""
    with daemon.supervisor(name) as supervisor:
        assert isinstance(supervisor, NativeSupervisor)
        root = supervisor.folder / "root"
        with _unpacked(archive, supervisor.folder / "incoming") as files:
            supervisor.stop()
            output_of(["find", str(root), "-mindepth", "1", "-delete"])
            output_of(["cp", "-a", f"{files}/.", str(root)])
        supervisor.options = replace(supervisor.options, argv=command or supervisor.options.argv)
        supervisor.options = replace(supervisor.options, is_copy=True, channel=None, memory=None)
        return supervisor.start()


@contextmanager
def _unpacked(archive: Path, folder: Path) -> Iterator[Path]:
    try:
        with tarfile.open(archive, "r:") as members:
            comment = members.pax_headers.get("comment", "")
    except tarfile.TarError:
        comment = ""
    if comment != _COMMENT:
        raise SnapshotError(f"{archive} is not from `export_checkpoint`, or is from a newer llenvs-ray")
    folder.mkdir()
    try:
        output_of([*TAR, "-x", "--same-owner", "--same-permissions", "-C", str(folder), "-f", str(archive)])
        yield folder
    finally:
        shutil.rmtree(folder)
