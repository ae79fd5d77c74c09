"""Compares the time of `llenvs-ray --help` with that of a Python process that only imports Typer."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import Result, seconds

ROUNDS = 30


def measure(folder: Path) -> Iterator[Result]:
    commands = ([Path(sys.executable).with_name("llenvs-ray"), "--help"], [sys.executable, "-c", "import typer"])
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    help_seconds, import_seconds = map(
        median, zip(*([seconds(run, command) for command in commands] for _ in range(ROUNDS)), strict=True)
    )
    detail = f"{help_seconds * 1e3:.0f} and {import_seconds * 1e3:.0f} ms (medians)"
    yield Result("--help against import typer", detail, help_seconds / import_seconds, 5, higher_is_better=False)
