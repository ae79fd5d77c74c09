"""Waits for something that another process does."""

import time


def wait_for(condition, timeout=120):
    """A costly condition is tried less often, so that it leaves the CPU to what it waits for."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(min(0.05 + 4 * (time.monotonic() - began), 0.5))


def stalled_pid(folder):
    return int(wait_for(lambda: (folder / "stalled").exists() and (folder / "stalled").read_text()))
