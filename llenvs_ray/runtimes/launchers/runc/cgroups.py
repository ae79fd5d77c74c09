"""Thaws and removes a container's cgroups without runc, because runc may be the program that has stalled."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from llenvs_ray.runtimes.deadlines import reap_orphans

_ROOT = Path("/sys/fs/cgroup")
_THAWING = {"freezer.state": "THAWED", "cgroup.freeze": "0"}  # In cgroups v1 and v2.
_REMOVAL_TRIES, _REMOVAL_PAUSE = 50, 0.1


def thaw(cgroups: Iterable[str | Path]) -> None:
    """Unfreeze the cgroups. In cgroups v1, a frozen process does not even die of SIGKILL."""
    for cgroup in cgroups:
        for name, value in _THAWING.items():
            if (file := Path(cgroup, name)).exists():
                with suppress(OSError):
                    file.write_text(value)


def of_spec(cgroups_path: str) -> list[Path]:
    """Return where runc may have made a spec's cgroups. Leave out systemd's, which systemd removes itself."""
    return [top / cgroups_path[1:] for top in (_ROOT, *_ROOT.iterdir())] if cgroups_path.startswith("/") else []


def remove(cgroups: Iterable[Path]) -> None:
    """Remove a container's own cgroups, with the processes in them."""
    thaw(found := [cgroup for cgroup in cgroups if "llenvs-ray-" in cgroup.name and cgroup.is_dir()])
    killed = set()
    for _ in range(_REMOVAL_TRIES):
        for cgroup in found:
            with suppress(OSError):
                for pid in (cgroup / "cgroup.procs").read_text().split():
                    os.kill(int(pid), signal.SIGKILL)
                    killed.add(int(pid))
                cgroup.rmdir()
        if not (found := [cgroup for cgroup in found if cgroup.exists()]):
            break
        time.sleep(_REMOVAL_PAUSE)
    reap_orphans(list(killed))
