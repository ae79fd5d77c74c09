"""Clearing up under whichever runtimes this node has."""

from contextlib import suppress

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes.daemon.session import remove_abandoned
from llenvs_ray.runtimes.images.podman_store import remove_task_images
from llenvs_ray.runtimes.podman.command import podman
from llenvs_ray.runtimes.podman.hpc import discover
from llenvs_ray.runtimes.programs import which


def clean_up(*, images: bool) -> tuple[int, int]:
    """How many killed runs were cleared up after, and how many task images were removed from the node's stores."""
    stores = [podman] if which("podman") else []
    sessions = set(remove_abandoned(next(iter(stores), None)))
    with suppress(MachineError):  # It is not installed, or could never have run.
        sessions.update(remove_abandoned(hpc := discover().podman))
        stores.append(hpc)
    return len(sessions), sum(map(remove_task_images, stores)) if images else 0
