"""runc's command line. A session has a state folder of its own, so nothing else's containers are in sight."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from llenvs_ray.runtimes.deadlines import STALL_SECONDS, StalledError, kill_tree
from llenvs_ray.runtimes.launchers.runc import cgroups
from llenvs_ray.runtimes.programs import run
from llenvs_ray.runtimes.sessions import SOCKETS


def state_folder(session: str) -> Path:
    return SOCKETS / session / "runc"


def runc(session: str, *arguments: str) -> list[str]:
    return ["runc", f"--root={state_folder(session)}", *arguments]


def state(session: str, name: str) -> Any:
    return json.loads((state_folder(session) / name / "state.json").read_bytes())


def delete(session: str, name: str) -> None:
    """With its processes and its cgroup. False if runc has no such container."""
    if (state_folder(session) / name).exists() and not _delete_ended(session, name):
        paths = cgroup_paths(session, name)
        cgroups.thaw(paths)
        with suppress(StalledError):
            run(runc(session, "delete", "--force", name), STALL_SECONDS)
        cgroups.remove(map(Path, paths))  # runc leaves them if it stalls, or if a process takes long to end.


def cgroup_paths(session: str, name: str) -> list[str]:
    """Empty where runc has no such container, or made no cgroups for it."""
    with suppress(OSError, ValueError, KeyError):
        return list((state(session, name)["cgroup_paths"] or {}).values())
    return []


def end_calls(session: str) -> None:
    """Kill the calls to runc that a dead run left, with CRIU under them, and thaw what they froze."""
    mark = os.fsencode(f"runc\0--root={SOCKETS / session}/")
    for pid in filter(str.isdigit, os.listdir("/proc")) if _names(session) else ():
        with suppress(OSError):
            if mark in Path(f"/proc/{pid}/cmdline").read_bytes():
                kill_tree(int(pid))
    for name in _names(session):
        cgroups.thaw(cgroup_paths(session, name))


def _delete_ended(session: str, name: str) -> bool:
    """Spares a call to runc where empty cgroups are all that is left. The kernel refuses to remove one in use."""
    with suppress(OSError, ValueError, KeyError):
        kept = state(session, name)
        config, paths = kept["config"], {os.path.realpath(path) for path in (kept["cgroup_paths"] or {}).values()}
        has_more = config["cgroups"].get("Systemd") or (config.get("Hooks") or {}).get("poststop")
        if paths and not has_more and all(cgroup.endswith(name) for cgroup in paths):
            for cgroup in paths:
                os.rmdir(cgroup)
            shutil.rmtree(state_folder(session) / name)
            return True
    return False


def delete_all(session: str) -> None:
    with ThreadPoolExecutor(16) as threads:  # Most of the time goes to waiting.
        list(threads.map(lambda name: delete(session, name), _names(session)))


def _names(session: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(state_folder(session))
    return []
