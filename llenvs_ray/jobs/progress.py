"""How far a run is and how fast it goes, for its display and for `status.json`."""

import math
import time
from collections import deque
from dataclasses import asdict, dataclass, field, replace
from typing import Literal, Protocol

from llenvs_ray.core.allocation import node_name
from llenvs_ray.core.rollouts import Rollout
from llenvs_ray.dataset.folder import STATUS, DatasetFolder
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.scheduler.pool import WorkerPool
from llenvs_ray.scheduler.preparation import TaskPreparer
from llenvs_ray.scheduler.sizing import Requirements

TICK_SECONDS = 0.25
STATUS_SECONDS = 2
_WINDOW_SECONDS = 600
type RunState = Literal["running", "finished", "stopped"]


@dataclass(frozen=True, kw_only=True)
class Progress:
    state: RunState = "running"
    stored: int = 0
    known: int = 0
    """The rollouts that are planned by now."""
    expected: int = 0
    """`known`, and an estimate of the branches from states that are still to be collected."""
    running: int = 0
    nodes: int = 0
    slots: float = 0
    per_second: float = 0
    errors: dict[str, int] = field(default_factory=dict)
    tokens: int = 0
    set_aside: dict[str, str] = field(default_factory=dict)
    """Why a task or an imported trajectory is not played, by its name."""
    building: list[str] = field(default_factory=list)
    """The tasks whose images are being built or pulled."""
    is_service: bool = False
    """Whether callers ask for the rollouts, so that there is no planned end."""
    is_paused: bool = False

    @property
    def seconds_left(self) -> float | None:
        return (self.expected - self.stored) / self.per_second if self.per_second else None


class Observer(Protocol):
    """Shows a run to its user."""

    def note(self, message: str) -> None: ...

    def finished(self, rollout: Rollout) -> None: ...

    def progress(self, progress: Progress) -> None: ...


class Throughput:
    """Rollouts a second, over the last ten minutes."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def update(self, n_finished: int) -> float:
        now, samples = time.monotonic(), self._samples
        if not samples or now - samples[-1][0] >= 1:
            samples.append((now, n_finished))
        while now - samples[0][0] > _WINDOW_SECONDS:
            samples.popleft()
        return (n_finished - samples[0][1]) / (now - samples[0][0]) if now > samples[0][0] else 0


class ProgressPublisher:
    """Adds the pool's load to a run's counts, and gives the result to the observer and to `status.json`."""

    def __init__(self, folder: DatasetFolder, observer: Observer, pool: WorkerPool, preparer: TaskPreparer) -> None:
        self._folder, self._observer, self._pool, self._preparer = folder, observer, pool, preparer
        self._requirements: list[Requirements] = []
        self._throughput, self.n_finished = Throughput(), 0
        self._published = self._stored = -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._published >= TICK_SECONDS

    def add_task(self, prepared: PreparedTask) -> None:
        self._requirements.append(Requirements.of(prepared, prepared.peak_containers))

    def publish(self, counts: Progress) -> None:
        pool, is_running = self._pool, counts.state == "running"
        progress = replace(
            counts,
            running=pool.n_running if is_running else 0,
            nodes=pool.n_nodes,
            slots=pool.slots_for(self._requirements),
            per_second=self._throughput.update(self.n_finished) if self.n_finished or pool.n_running else 0,
            building=self._preparer.building if is_running else [],
        )
        self._observer.progress(progress)
        self._published = now = time.monotonic()
        if not is_running or now - self._stored >= STATUS_SECONDS:
            self._stored = now
            self._folder.write_json(STATUS, {"updated": time.time(), "host": node_name(), **asdict(progress)})
