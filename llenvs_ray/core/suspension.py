"""Notices when this process was suspended: by SIGSTOP, a cgroup's freezer, a paused virtual machine or system sleep.

A thread beats twice a second. A late beat is a suspension unless the process was busy meanwhile: it used the CPU, or
the thread kept waking to ask for the interpreter's lock, which a stopped thread cannot do.
"""

import asyncio
import os
import resource
import sys
import threading
import time
from functools import cache

_BEAT_SECONDS = 0.5
_LEAST_SECONDS = 2.0
_WAKING_SECONDS = 0.02
"""How long a thread may take to get a CPU on a loaded machine."""


def suspended_so_far() -> float:
    """The seconds of suspension that are known by now. The first call starts the count."""
    return _heart(os.getpid()).suspended


async def suspended_since(mark: float) -> float:
    """The seconds of suspension since `suspended_so_far` gave `mark`, with one that has only just ended."""
    heart = _heart(os.getpid())
    while _now() - heart.last_beat > _LEAST_SECONDS:
        await asyncio.sleep(0.01)
    return heart.suspended - mark


class _Heart:
    def __init__(self) -> None:
        self.suspended, self.last_beat = 0.0, _now()

    def beat(self) -> None:
        cpu, wakings = time.process_time(), _wakings()
        while True:
            time.sleep(_BEAT_SECONDS)
            cpu_before, wakings_before = cpu, wakings
            cpu, wakings, now = time.process_time(), _wakings(), _now()
            busy = max(cpu - cpu_before, (wakings - wakings_before) * (sys.getswitchinterval() + _WAKING_SECONDS))
            if (late := now - self.last_beat - _BEAT_SECONDS) - busy >= _LEAST_SECONDS - _BEAT_SECONDS:
                self.suspended += late
            self.last_beat = now


@cache
def _heart(pid: int) -> _Heart:
    """A forked child has none of its parent's threads, and so gets its own."""
    heart = _Heart()
    threading.Thread(target=heart.beat, name="llenvs-ray-heartbeat", daemon=True).start()
    return heart


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _wakings() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
