"""Locks on storage that nodes share. Compute nodes may refuse `flock` there, even where login nodes allow it.

So a lock is a lease: a file that its holder keeps touching. Another process takes it over once the holder has died on
the same node, or has not touched it for `LEASE_SECONDS`.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import AsyncSoftFileLease, SoftFileLease, Timeout

LEASE_SECONDS = 30
OWNER_FILES = LOCK, LEASE = ".lock", ".lease"
_TAKEOVER_SECONDS = 3


def lease(path: Path) -> SoftFileLease:
    return SoftFileLease(path, lease_duration=LEASE_SECONDS, poll_interval=0.01)


def async_lease(path: Path) -> AsyncSoftFileLease:
    return AsyncSoftFileLease(path, lease_duration=LEASE_SECONDS)


@contextmanager
def sole_owner(folder: Path) -> Iterator[Callable[[], bool]]:
    """Be the only process that holds `folder`, or raise `BlockingIOError`.

    Yields a function that tells whether this process still holds it. One that was suspended for long may not.
    """
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Where it works, this spares a refusal the wait.
        except BlockingIOError:
            raise
        except OSError:
            pass
        try:
            stack.enter_context((held := lease(folder / LEASE)).acquire(LEASE_SECONDS + _TAKEOVER_SECONDS))
        except Timeout:
            raise BlockingIOError from None
        token = str(held.token)

        def is_held() -> bool:
            with suppress(FileNotFoundError):
                return token in (folder / LEASE).read_text()
            return False

        yield is_held
