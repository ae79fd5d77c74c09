"""What the scheduler and the actors say to each other."""

from dataclasses import dataclass

from llenvs_ray.core.config import BranchConfig, PolicyConfig
from llenvs_ray.core.errors import LlenvsError, RolloutError, VerifierError
from llenvs_ray.core.records import Planned, Rollout, SavedState, Turn
from llenvs_ray.shell.sandbox import Stage


@dataclass(frozen=True)
class Work:
    """One attempt at one rollout."""

    planned: Planned
    stage: Stage
    policy: PolicyConfig
    branch: BranchConfig | None
    """Which of a collection's states need a way back, and which way."""
    start: SavedState | None
    """A branch's state, or the last one of an interrupted collection."""
    prefix: tuple[Turn, ...]
    attempt: int


@dataclass(frozen=True)
class Saved:
    state: SavedState
    turn: Turn | None
    """The one that led to it."""


@dataclass(frozen=True)
class Finished:
    """The attempt is over and its container is gone."""

    rollout: Rollout
    retry: bool = False


@dataclass(frozen=True)
class Fatal:
    """No rollout can succeed, so the run stops and the pending ones stay pending."""

    error: LlenvsError


type Event = Saved | Finished | Fatal


def failure(planned: Planned, error: RolloutError, attempt: int = 1) -> Finished:
    output, rewards = (error.output, error.rewards) if isinstance(error, VerifierError) else (None, None)
    rollout = Rollout(
        planned, "error", attempt, rewards=rewards, verifier_output=output, error=error.code, error_message=str(error)
    )
    return Finished(rollout, error.retry)
