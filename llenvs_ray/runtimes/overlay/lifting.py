"""Moving what a copy inherits into its upper directory, where an overlay would treat it otherwise than the original.

All that a container wrote is in its upper directory. In its copy, the same files are in lower ones.
"""

import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from llenvs_ray.runtimes.overlay.layers import Layer

_LARGE_PROGRAM_BYTES = 2**20


def lift_files(mount: Path, stack: Sequence[Layer], paths: Iterable[str]) -> bool:
    """Lift those of `paths` that are inherited files. Returns whether there were any.

    A read-only mapping of a lower file never shows later writes. Large programs and libraries stay where they are:
    they are costly to copy, and are replaced by new files rather than written to while they run.
    """
    root, is_lifted = mount.resolve(), False
    for path in paths:
        if any(path in layer.descriptions for layer in stack) and _is_plain_file(file := root / path):
            with file.open("rb") as content:
                if content.read(4) == b"\x7fELF" and file.stat().st_size > _LARGE_PROGRAM_BYTES:
                    continue
            os.close(os.open(file, os.O_WRONLY))
            is_lifted = True
    return is_lifted


def _is_plain_file(file: Path) -> bool:
    return os.path.realpath(file) == str(file) and file.exists() and stat.S_ISREG(file.stat().st_mode)
