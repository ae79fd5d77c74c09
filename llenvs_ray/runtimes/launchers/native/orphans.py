"""Ends containers, and reaps the processes that the daemon adopts. A container cannot end while one is unreaped."""

import os
import re
import signal
import threading
from contextlib import suppress
from pathlib import Path

from llenvs_ray.runtimes.deadlines import reap_orphans

_POLL_SECONDS, _POLLS = 0.5, 120
_STRAY = re.compile(r"^State:\tZ.*^NSpid:(\t\d+)+\t(?!1$)\d+$", re.MULTILINE | re.DOTALL)


def reap_in_background(pid: int) -> threading.Thread:
    def reap() -> None:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)

    (thread := threading.Thread(target=reap, daemon=True)).start()
    return thread


def end_container(first_pid: int) -> None:
    """Kill a container and reap it. Give up on one that is stuck in the kernel, as on a dead network filesystem."""
    os.kill(first_pid, signal.SIGKILL)
    reaping = reap_in_background(first_pid)
    for _ in range(_POLLS):
        reaping.join(_POLL_SECONDS)
        if not reaping.is_alive():
            return
        _reap_strays()


def kill_by_root(name_prefix: str) -> None:
    """Kill the processes of all containers whose names start so. This repeats, because some may fork meanwhile."""
    killed: set[str] = set()
    while found := {pid for pid in os.listdir("/proc") if pid.isdigit() and _runs_in(pid, name_prefix)} - killed:
        for pid in found:
            with suppress(OSError):
                os.kill(int(pid), signal.SIGKILL)
        killed |= found
    if killed:
        reap_orphans(list(map(int, killed)))


def _runs_in(pid: str, name_prefix: str) -> bool:
    """Return whether the process's root directory is that of a container whose name starts so."""
    with suppress(OSError):
        mounts = Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines()
        return any(f"containers/{name_prefix}".encode() in line and line.split(b" ")[4] == b"/" for line in mounts)
    return False


def _reap_strays() -> None:
    """Reap the zombies whose ids the daemon never learnt, because the forked call that started them was killed."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if _STRAY.search(Path(f"/proc/{pid}/status").read_text(errors="replace")):
                os.waitpid(int(pid), os.WNOHANG)
