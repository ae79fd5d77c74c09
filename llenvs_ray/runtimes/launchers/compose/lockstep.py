"""Runs one piece of work for each service at once, so that they can wait for each other at barriers."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, BrokenBarrierError


def in_lockstep[T](work: Callable[[str], T], names: Collection[str], barriers: Sequence[Barrier]) -> dict[str, T]:
    """Return each name's result. A failure breaks the barriers, and is raised once all the work has ended."""

    def run(name: str) -> T:
        try:
            return work(name)
        except BaseException:
            for barrier in barriers:
                barrier.abort()
            raise

    with ThreadPoolExecutor(len(names)) as threads:
        futures = {name: threads.submit(run, name) for name in names}
    for future in futures.values():
        if (error := future.exception()) and not isinstance(error, BrokenBarrierError):
            raise error
    return {name: future.result() for name, future in futures.items()}
