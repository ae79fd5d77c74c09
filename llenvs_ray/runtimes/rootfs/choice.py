"""Finds the quickest kind of root filesystem that works in the daemon's working directory."""

import errno
import shutil
from collections.abc import Callable
from pathlib import Path

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes.daemon.settings import DaemonSettings
from llenvs_ray.runtimes.rootfs.base import RootFilesystem
from llenvs_ray.runtimes.rootfs.cache import DirectoryCache
from llenvs_ray.runtimes.rootfs.copies import CopiedRootFilesystem
from llenvs_ray.runtimes.rootfs.mounters import FuseMounter, KernelMounter
from llenvs_ray.runtimes.rootfs.overlay import OverlayRootFilesystem
from llenvs_ray.runtimes.rootfs.root import write_hosts_layer


def choose_rootfs(
    settings: DaemonSettings, cache: DirectoryCache, on_lost: Callable[[str], None]
) -> tuple[RootFilesystem, str | None]:
    """Return the root filesystem for `rootfs_mode`, and the reason why it cannot work on this node, if there is one.

    `on_lost` gets the name of a container whose root filesystem has stopped working.
    """
    write_hosts_layer()
    rootfs: RootFilesystem
    rootfs, why_not = _overlay(settings.rootless, cache, on_lost)
    if settings.rootfs_mode == "sandbox" or (why_not and settings.rootfs_mode == "auto"):
        rootfs, why_not = CopiedRootFilesystem(settings.rootless, cache), None
    return rootfs, why_not if shutil.which("tar") else "tar is not installed"


def _overlay(
    rootless: bool, cache: DirectoryCache, on_lost: Callable[[str], None]
) -> tuple[OverlayRootFilesystem, str | None]:
    overlay, place = OverlayRootFilesystem(KernelMounter(rootless), cache), Path.cwd().parent
    try:
        overlay.check()
        return overlay, None
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            return overlay, f"an overlay cannot be mounted in {place} ({error.strerror})"
    try:
        (by_fuse := OverlayRootFilesystem(FuseMounter(lambda mount: on_lost(mount.parent.name)), cache)).check()
        return by_fuse, None
    except (OSError, MachineError) as error:
        why = f"fuse-overlayfs does not work there ({error.strerror})" if isinstance(error, OSError) else error
        return overlay, f"{place} has no extended attributes for an overlay, and {why}"
