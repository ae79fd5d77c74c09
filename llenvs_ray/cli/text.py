"""Text from a task, a container or a model is shown, and never obeyed, by the terminal."""

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROLS.sub("\ufffd", text)


def plain_console(*, stderr: bool = False, width: int = 160) -> Console:
    """It takes no text for markup. `width` holds where there is no terminal."""
    console = Console(markup=False, highlight=False, emoji=False, stderr=stderr)
    if not console.is_terminal:
        console.width = width
    return console


def plain_table(*columns: str) -> Table:
    return Table(*columns, box=box.HORIZONTALS, pad_edge=False)


def building_text(tasks: Sequence[str]) -> str:
    return printable(f"building the image{'s' * (len(tasks) > 1)} of {' and '.join(tasks)}")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
