"""Detects that this process was suspended by SIGSTOP, a cgroup freezer, a paused virtual machine or system sleep.

A heartbeat thread wakes twice a second. A late beat counts as a suspension unless the process was busy in the meantime.
It was busy if it used the CPU, or if the thread kept waking up to ask for the GIL, which a suspended thread cannot do.
"""

import asyncio
import os
import resource
import sys
import threading
import time
from functools import cache

_BEAT_SECONDS = 0.5
_MIN_SUSPENSION_SECONDS = 2.0
_WAKEUP_SECONDS = 0.02
"""How long a thread that wakes up may have to wait for a CPU on a loaded machine."""


def suspended_so_far() -> float:
    """Return the total seconds of suspension that have been detected so far. The first call starts the detection."""
    return _heartbeat(os.getpid()).suspended


async def suspended_since(baseline: float) -> float:
    """Return the seconds of suspension since `suspended_so_far` returned `baseline`.

    If a suspension has only just ended, this waits for the next heartbeat, so that it is counted too.
    """
    heartbeat = _heartbeat(os.getpid())
    while _now() - heartbeat.last_beat > _MIN_SUSPENSION_SECONDS:
        await asyncio.sleep(0.01)
    return heartbeat.suspended - baseline


class _Heartbeat:
    def __init__(self) -> None:
        self.suspended, self.last_beat = 0.0, _now()

    def beat(self) -> None:
        """Run forever, and add the length of each suspension to `suspended`."""
        cpu, wakeups = time.process_time(), _wakeups()
        while True:
            time.sleep(_BEAT_SECONDS)
            cpu_before, wakeups_before = cpu, wakeups
            cpu, wakeups, now = time.process_time(), _wakeups(), _now()
            busy = max(cpu - cpu_before, (wakeups - wakeups_before) * (sys.getswitchinterval() + _WAKEUP_SECONDS))
            if (late := now - self.last_beat - _BEAT_SECONDS) - busy >= _MIN_SUSPENSION_SECONDS - _BEAT_SECONDS:
                self.suspended += late
            self.last_beat = now


@cache
def _heartbeat(pid: int) -> _Heartbeat:
    """Start one heartbeat per process. The cache is keyed by `pid` because a forked child inherits no threads."""
    heartbeat = _Heartbeat()
    threading.Thread(target=heartbeat.beat, name="llenvs-ray-heartbeat", daemon=True).start()
    return heartbeat


def _now() -> float:
    """Read a clock that keeps running during system sleep, unlike `time.monotonic`."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _wakeups() -> int:
    """Count the voluntary context switches of this thread."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
