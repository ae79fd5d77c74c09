"""Reaps the processes that runc leaves to the node daemon. A container cannot end while one is unreaped."""

import os
import re
import signal
import threading
from contextlib import suppress
from pathlib import Path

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


def _reap_strays() -> None:
    """Reap the zombies left by a `runc exec` that failed before it wrote its process's id."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if _STRAY.search(Path(f"/proc/{pid}/status").read_text(errors="replace")):
                os.waitpid(int(pid), os.WNOHANG)
