"""Keeps room for CRIU in the kernel's allowance of pipe buffers for one user, `fs.pipe-user-pages-soft`.

By default that is 1,024 pipes, which the engine's own processes in about a hundred containers use up. The kernel then
lets no pipe grow, and CRIU, which gives its pipes the size of their originals, can neither dump nor restore.
"""

import fcntl
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from llenvs_ray.runtimes.procfs import number_in, text_of

_PIPES_FOR_A_DUMP, _LARGE_BYTES = 16, 2**20
_SMALL_BYTES = 8192
"""The size that the kernel itself gives new pipes once the allowance is used up."""


def make_room(first_pids: Iterable[int]) -> None:
    """If the allowance is nearly used up, shrink the pipes of the engine's processes in these containers."""
    for pid in () if _has_room() else first_pids:
        for process in Path(f"/proc/{pid}/root/proc").glob("[0-9]*"):
            if text_of(process / "comm").startswith("llenvs-ray"):
                for link in process.glob("fd/*"):
                    _shrink(link)


def _has_room() -> bool:
    size = min(_LARGE_BYTES, number_in(Path("/proc/sys/fs/pipe-max-size")))
    with suppress(PermissionError), ExitStack() as pipes:
        for _ in range(_PIPES_FOR_A_DUMP):
            for end in (ends := os.pipe()):
                pipes.callback(os.close, end)
            fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, size)
        return True
    return False


def _shrink(link: Path) -> None:
    with suppress(OSError):  # The process has ended, or the pipe holds more than would fit.
        if link.is_fifo():
            with open(os.open(link, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as pipe:
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _SMALL_BYTES)
