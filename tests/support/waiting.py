"""Waits for something that another process does."""

import time


def wait_for(condition, timeout=120):
    """Returns the condition's first true result. A costly condition is tried less often, to spare the CPU."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(min(0.05 + 4 * (time.monotonic() - began), 0.5))


def stalled_pid(folder):
    return int(wait_for(lambda: (folder / "stalled").exists() and (folder / "stalled").read_text()))
