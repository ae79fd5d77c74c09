"""Removes what killed runs left on this node, under whichever runtimes the node has."""

from contextlib import suppress

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes.daemon.session import remove_abandoned
from llenvs_ray.runtimes.images.podman_store import remove_task_images
from llenvs_ray.runtimes.podman.command import podman
from llenvs_ray.runtimes.podman.hpc import discover
from llenvs_ray.runtimes.programs import which


def clean_up(*, images: bool) -> tuple[int, int]:
    """Return the number of killed runs that were cleaned up, and the number of task images that were removed."""
    stores = [podman] if which("podman") else []
    sessions = set(remove_abandoned(next(iter(stores), None)))
    with suppress(MachineError):  # podman-hpc is not installed, or could never have run here.
        sessions.update(remove_abandoned(hpc := discover().podman))
        stores.append(hpc)
    return len(sessions), sum(map(remove_task_images, stores)) if images else 0
