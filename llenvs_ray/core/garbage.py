"""Tunes Python's garbage collector for the engine's own long-lived processes. A user's program is left as it is."""

import gc

_OBJECTS_PER_COLLECTION = 10_000


def collect_garbage_rarely() -> None:
    gc.freeze()  # The imported modules stay for good, so the collector need not search them.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
