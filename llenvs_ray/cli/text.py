"""Helpers for terminal output. Text from a task, container or model must never be interpreted as escapes or markup."""

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace control characters, other than tab and newline, so that the text cannot control the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def plain_console(*, stderr: bool = False, width: int = 160) -> Console:
    """Return a Rich console that interprets no markup. `width` applies when the output is not a terminal."""
    console = Console(markup=False, highlight=False, emoji=False, stderr=stderr)
    if not console.is_terminal:
        console.width = width
    return console


def plain_table(*columns: str) -> Table:
    return Table(*columns, box=box.HORIZONTALS, pad_edge=False)


def building_text(tasks: Sequence[str]) -> str:
    """Return the progress phrase for the tasks whose images are being built."""
    return printable(f"building the image{'s' * (len(tasks) > 1)} of {' and '.join(tasks)}")


def duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, whichever reads best."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
