"""Private copies of the task's files that a compose service mounts with write access."""

from collections.abc import Sequence
from pathlib import Path

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.deadlines import LONG_SECONDS
from llenvs_ray.runtimes.programs import run
from llenvs_ray.runtimes.rootfs.root import CONTAINERS


def copy_bind_sources(_: NodeDaemon, name: str, folder: Path, paths: Sequence[str]) -> Path:
    """Copy `paths` from `folder` to a new folder, which lasts until `name` is released. This is a daemon request.

    A path that does not exist becomes an empty directory.
    """
    (target := (CONTAINERS / name / "binds").absolute()).mkdir(parents=True)
    for path in paths:
        if not (folder / path).exists():
            (target / path).mkdir(parents=True, exist_ok=True)
        elif run(["cp", "-a", "--parents", "--", path, str(target)], LONG_SECONDS, cwd=folder).returncode:
            raise RuntimeCallError(f"Cannot copy {folder}/{path} to the scratch folder.")
    return target
