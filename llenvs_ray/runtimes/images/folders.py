"""Turns an image into a directory on this node, from which root filesystems are made. This runs in the daemon."""

from pathlib import Path

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.daemon.settings import DaemonSettings
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS
from llenvs_ray.runtimes.images.sif_files import unpack_sif
from llenvs_ray.runtimes.podman.command import TASK_IMAGES
from llenvs_ray.runtimes.programs import output_of, run, which

_STORE_SECONDS = 10 * SHORT_SECONDS
"""Podman locks its store while it writes an image, so even a quick command can have to wait."""


def image_folder(settings: DaemonSettings, image: str, folder: Path) -> tuple[Path, int]:
    """Mount or unpack an image in `folder`. Return its root directory, and the bytes that it takes on the disk."""
    file = settings.image_file(image)
    if settings.image_format != "archive" and not file.exists():
        raise MachineError(
            f"This node cannot read {file}. Put `image_store` on a shared filesystem, and run `prepare`."
        )
    if settings.image_format == "sif":
        return unpack_sif(file, folder)
    if settings.image_format == "squash":
        program = which("squashfuse_ll") or "squashfuse"
        output_of([program, "-o", "allow_other", str(file), str(folder.absolute())], SHORT_SECONDS)
        return folder, 0
    assert settings.podman
    load_if_missing(settings, image)
    # A bind mount keeps the image available, so that a crash leaves no mount count behind in Podman's store.
    mounted = output_of(settings.podman("image", "mount", image), _STORE_SECONDS)
    try:
        syscalls.bind(Path(mounted.strip()), folder)
        return folder, 0
    finally:
        run(settings.podman("image", "unmount", image), _STORE_SECONDS)


def load_if_missing(settings: DaemonSettings, image: str) -> None:
    """Load the image from the shared image store, if Podman's store on this node lacks it."""
    podman, file = settings.podman, settings.image_file(image)
    if not (podman and settings.image_format == "archive" and file.exists()):
        return
    if run(podman("image", "exists", image), _STORE_SECONDS).returncode:
        output_of(podman("load", f"--input={file}"), **podman.unpacking_variables())
        output_of(podman("tag", image, f"{TASK_IMAGES}:{image[:32]}"), _STORE_SECONDS)
