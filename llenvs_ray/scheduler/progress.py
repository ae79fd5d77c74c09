"""How far a run is, how fast it goes, and how long it has left."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

_WINDOW_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Progress:
    state: Literal["running", "finished", "stopped"] = "running"
    stored: int = 0
    known: int = 0
    """Rollouts that are planned by now."""
    expected: int = 0
    """With the branches of states that are still to be collected."""
    running: int = 0
    nodes: int = 0
    slots: float = 0
    per_second: float = 0
    errors: dict[str, int] = field(default_factory=dict)
    tokens: int = 0
    set_aside: dict[str, str] = field(default_factory=dict)
    """Why, by the name of the task or of the imported trajectory."""
    building: list[str] = field(default_factory=list)
    """The tasks whose images are being built or pulled."""

    @property
    def seconds_left(self) -> float | None:
        return (self.expected - self.stored) / self.per_second if self.per_second else None


class Pace:
    """Rollouts a second, over the last ten minutes."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()

    def given(self, finished: int) -> float:
        now, marks = time.monotonic(), self._marks
        if not marks or now - marks[-1][0] >= 1:
            marks.append((now, finished))
        while now - marks[0][0] > _WINDOW_SECONDS:
            marks.popleft()
        return (finished - marks[0][1]) / (now - marks[0][0]) if now > marks[0][0] else 0
