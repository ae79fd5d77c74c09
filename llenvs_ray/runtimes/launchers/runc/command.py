"""runc's command line. Each session has its own state folder, so runc sees no other program's containers."""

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
    """Delete a container with its processes and cgroups, if runc knows it."""
    if (state_folder(session) / name).exists() and not _delete_ended(session, name):
        paths = cgroup_paths(session, name)
        cgroups.thaw(paths)
        with suppress(StalledError):
            run(runc(session, "delete", "--force", name), STALL_SECONDS)
        cgroups.remove(map(Path, paths))  # runc leaves them if it stalls, or if a process takes long to end.


def cgroup_paths(session: str, name: str) -> list[str]:
    """Return an empty list if runc has no such container, or made no cgroups for it."""
    with suppress(OSError, ValueError, KeyError):
        return list((state(session, name)["cgroup_paths"] or {}).values())
    return []


def end_calls(session: str) -> None:
    """Kill the calls to runc that a dead run left, with CRIU under them, and thaw what they froze."""
    marker = os.fsencode(f"runc\0--root={SOCKETS / session}/")
    for pid in filter(str.isdigit, os.listdir("/proc")) if _names(session) else ():
        with suppress(OSError):
            if marker in Path(f"/proc/{pid}/cmdline").read_bytes():
                kill_tree(int(pid))
    for name in _names(session):
        cgroups.thaw(cgroup_paths(session, name))


def _delete_ended(session: str, name: str) -> bool:
    """Delete a container without calling runc, if only empty cgroups are left, and return whether that worked.

    This is safe because the kernel refuses to remove a cgroup that is in use.
    """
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
