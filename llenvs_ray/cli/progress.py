"""A live bar on a terminal, and plain lines anywhere else."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from llenvs_ray.cli.text import building_text, printable
from llenvs_ray.core.rollouts import Rollout
from llenvs_ray.jobs.progress import Progress

_LINE_SECONDS = (2.0, 60.0)
"""Plain lines come a tenth of the run so far apart, within these bounds."""


class Display:
    def __init__(self, console: Console) -> None:
        self._console = console
        columns = (SpinnerColumn(), BarColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
        self._bar = Bar(*columns, console=console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("starting", total=None)
        self._began = self._last_line = time.monotonic()
        self.latest: Progress | None = None
        self._causes_shown: set[str] = set()
        self._has_shown_build = False

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def note(self, message: str) -> None:
        self._console.print(printable(message), soft_wrap=True)

    def finished(self, rollout: Rollout) -> None:
        if rollout.error and rollout.error not in self._causes_shown:
            self._causes_shown.add(rollout.error)
            self.note(f"First {rollout.error} error, in {rollout.spec.task.name}: {rollout.error_message}")

    def progress(self, progress: Progress) -> None:
        self.latest = progress
        now, (shortest, longest) = time.monotonic(), _LINE_SECONDS
        elapsed, errors = now - self._began, sum(progress.errors.values())
        nodes = f" on {progress.nodes} nodes" if progress.nodes > 1 else ""
        line = f"{progress.stored}/{progress.known} rollouts, {progress.running} running{nodes}, {errors} errors"
        line += f", {progress.per_second:.1f}/s"
        line += f", {building_text(progress.building)}" if progress.building else ""
        is_first_build = bool(progress.building) and not self._has_shown_build
        self._has_shown_build |= is_first_build
        if self._console.is_terminal:
            self._bar.update(self._task, description=line, completed=progress.stored, total=progress.known)
        elif is_first_build or now - self._last_line >= min(max(elapsed / 10, shortest), longest):
            self._last_line = now
            self.note(f"[{elapsed:4.0f} s] {line}")
