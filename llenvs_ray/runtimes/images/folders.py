"""Turns an image into a directory on this node, from which root filesystems are made. This runs in the daemon."""

from pathlib import Path

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.daemon.settings import DaemonSettings
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS
from llenvs_ray.runtimes.images.eviction import STORE_SECONDS
from llenvs_ray.runtimes.images.sif_files import unpack_sif
from llenvs_ray.runtimes.programs import output_of, run, which


def image_folder(settings: DaemonSettings, image: str, folder: Path) -> tuple[Path, int]:
    """Mount or unpack an image in `folder`. Return its root directory, and the bytes that it takes on the disk."""
    file = settings.image_file(image)
    if settings.image_format != "archive" and not file.exists():
        raise MachineError(
            f"This node cannot read {file}. Put `image_store` on a shared filesystem, and run `prepare`."
        )
    if settings.image_format == "sif":
        return unpack_sif(file, folder, one_user=settings.one_user)
    if settings.image_format == "squash":
        program = which("squashfuse_ll") or "squashfuse"
        output_of([program, "-o", "allow_other", str(file), str(folder.absolute())], SHORT_SECONDS)
        return folder, 0
    assert settings.podman
    # A bind mount keeps the image available, so that a crash leaves no mount count behind in Podman's store.
    mounted = output_of(settings.podman("image", "mount", image), STORE_SECONDS)
    try:
        syscalls.bind(Path(mounted.strip()), folder)
        return folder, 0
    finally:
        run(settings.podman("image", "unmount", image), STORE_SECONDS)
