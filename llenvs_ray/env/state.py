"""What the Python API takes and returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Action:
    text: str
    """A shell command, or the submit keyword."""


@dataclass(frozen=True)
class ObservationContent:
    text: str


@dataclass(frozen=True)
class Observation:
    prompt: str
    """The task's instruction."""
    state: ObservationContent
    """The newest text: the instruction after a reset, and then what the last command printed."""
    messages: tuple[dict[str, str], ...] = ()
    """The actions and observations so far, as `assistant` and `user` messages."""


@dataclass(frozen=True, kw_only=True)
class HarborHidden:
    """What the environment knows about a state and the policy is not shown."""

    task_index: int
    task_name: str
    instruction: str
    episode_step: int = 0
    difficulty: str = "n/a"
    recommended_timeout_sec: float | None = None
    last_action: str | None = None
    trajectory: tuple[str, ...] = ()


@dataclass(frozen=True)
class StateMetadata:
    step: int
    is_terminal: bool
    info: dict[str, Any]


@dataclass(frozen=True)
class State:
    observation: Observation
    hidden: HarborHidden
    metadata: StateMetadata


@dataclass(frozen=True)
class Rewards:
    total: float
    """The verifier's reward at the last step, and 0 before it."""


@dataclass(frozen=True)
class StepResult:
    next_state: State
    rewards: Rewards
    terminated: bool
    """The policy submitted, or destroyed its container."""
    truncated: bool
    """The episode ran out of steps or time."""
    info: dict[str, Any]
