"""What the scheduler and the actors say to each other."""

from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from llenvs_ray.core.allocation import Resources
from llenvs_ray.core.errors import LlenvsError, RolloutError, VerifierError
from llenvs_ray.core.policy_config import PolicyConfig
from llenvs_ray.core.records import RestoreChoice, Rollout, RolloutSpec, SavedState, Turn
from llenvs_ray.env.episode import Episode
from llenvs_ray.env.policy import Decision
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.sandbox.prepared_task import PreparedTask


@dataclass(frozen=True, kw_only=True)
class Work:
    """One attempt at one rollout."""

    spec: RolloutSpec
    attempt: int
    prepared: PreparedTask
    policy: PolicyConfig
    store: SnapshotStore | None
    start: SavedState | None
    """A branch's state, or the last one of an interrupted collection."""
    prefix: tuple[Turn, ...]
    earlier: tuple[bytes, ...] = ()
    """The marks of the states before `start`. They stay pickled unless its own snapshot fails."""
    replay_cache_bytes: int = 0
    """How much a node may keep in snapshots of replays."""
    save_by: RestoreChoice = "replay"
    probes: bool = False
    """Whether a branch reports marks even where it takes no snapshots."""
    save_at: Container[int] | None = None
    """The steps whose states are saved that way, where not all. The others get no dump of their processes."""
    count_unfaithful: bool = False
    """Whether to play on from a restore that is not known to be faithful."""
    fresh_budget: bool = False
    scores_states: bool = True
    """Whether process rewards are worth taking, because its states are kept."""
    artifacts: Path | None = None
    """Where to keep them."""
    forced: Decision | None = None
    """The first action, where the policy does not choose it."""
    recorded: tuple[Decision, ...] = ()
    """For the replay of an import, its actions from step 0. The policy goes on after them."""
    restorer: Callable[[PreparedTask], Awaitable[Episode]] | None = None
    """The caller's own way to `start`."""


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


@dataclass(frozen=True)
class Spent:
    tokens: int | None
    """None where the server did not count them."""


@dataclass(frozen=True)
class Notice:
    message: str


@dataclass(frozen=True)
class Joined:
    node_id: str
    resources: Resources


@dataclass(frozen=True)
class Left:
    """Its rollouts follow, as failures."""

    node_id: str


type Event = Saved | Finished | Fatal | Spent | Notice | Joined | Left
type Emit = Callable[[Sequence[Event]], None]


def failure(spec: RolloutSpec, error: RolloutError, attempt: int = 1) -> Finished:
    output, rewards = (error.output, error.rewards) if isinstance(error, VerifierError) else (None, None)
    rollout = Rollout(spec, "error", attempt, None, rewards, output, error.code, str(error), error.blame)
    return Finished(rollout, error.retry)
