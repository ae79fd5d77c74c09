"""What a job produces: turns, saved states and finished rollouts."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

type RestoreMethod = Literal["replay", "snapshot_fs", "snapshot_exact"]
type RestoreChoice = Literal["auto", "replay", "snapshot_fs", "snapshot_exact"]
type StopReason = Literal[
    "submitted", "max_steps", "trajectory_timeout", "context_overflow", "container_destroyed", "error"
]


class TaskKey(NamedTuple):
    """Names one task. The name alone does not: two different tasks can share it."""

    name: str
    checksum: str


@dataclass(frozen=True, slots=True)
class Turn:
    """One action and what came of it."""

    action: str
    observation: str
    exit_code: int | None
    """None when no command ran to its end: a plain submit, or a timeout."""
    seconds: float = 0.0
    """Time spent in the container, which counts against the trajectory's budget."""
    reply: str | None = None
    """The model's whole reply, where the action is only a part of it."""


@dataclass(frozen=True, slots=True)
class Restore:
    """A way back to a state: the one planned when it was saved, or the one that a rollout took."""

    method: RestoreMethod
    faithful: bool | None
    """None when nothing has checked it."""
    reason: str | None = None
    """Why no cheaper method served, or what this one loses."""


@dataclass(frozen=True, slots=True)
class SavedState:
    """One non-terminal point of a collected trajectory."""

    state_id: str
    task: TaskKey
    rollout_id: str
    step: int
    parent_state_id: str | None
    restore: Restore
    snapshot_id: str | None = None


@dataclass(frozen=True, slots=True)
class Planned:
    """The identity of one rollout, fixed by the job before it runs."""

    rollout_id: str
    task: TaskKey
    policy_id: str
    index: int
    """Its number among the task's trajectories, or among its state's branches."""
    state: SavedState | None = None
    """Where a branch starts. None for a collection."""


@dataclass(frozen=True, slots=True)
class Rollout:
    """A finished attempt at a rollout. It has a reward or an error, never both."""

    planned: Planned
    stop_reason: StopReason
    attempts: int = 1
    reward: float | None = None
    rewards: dict[str, float] | None = None
    verifier_output: str | None = None
    error: str | None = None
    error_message: str | None = None
    restore: Restore | None = None
    """How a branch reached its start, or how an interrupted collection was taken up again."""
    first_step: int = 0
    turns: tuple[Turn, ...] = ()
    """The turns from `first_step` on. Earlier ones were reported with saved states."""
    seconds: float = 0.0
