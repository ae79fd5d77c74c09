"""Private copies of the task's files that a compose service mounts with write access."""

from collections.abc import Sequence
from pathlib import Path

from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.launchers.compose.volumes import copy_task_files
from llenvs_ray.runtimes.rootfs.root import CONTAINERS


def copy_bind_sources(_: NodeDaemon, name: str, folder: Path, paths: Sequence[str]) -> Path:
    """Copy `paths` from `folder` to a new folder, which lasts until `name` is released. This is a daemon request."""
    copy_task_files(folder, paths, target := (CONTAINERS / name / "binds").absolute())
    return target
