"""What a job produces: turns, saved states and finished rollouts.

They travel with every rollout, so they have no `slots`, with which a dataclass is pickled several times slower.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal, NamedTuple, cast

from llenvs_ray.core.blame import Blame

type SnapshotMethod = Literal["snapshot_fs", "snapshot_exact"]
type RestoreMethod = Literal["replay", "snapshot_fs", "snapshot_exact", "snapshot_fs+replay", "snapshot_exact+replay"]
type RestoreChoice = Literal["auto", "replay", "snapshot_fs", "snapshot_exact"]
type StopReason = Literal[
    "submitted",
    "max_steps",
    "trajectory_timeout",
    "context_overflow",
    "container_destroyed",
    "grading_broken",
    "agent_exited",
    "min_reward",
    "setup_failed",
    "error",
]
type ActionType = Literal["text", "tool_calls", "keystrokes", "agent"]
type Sequel = Literal["same_conversation", "fresh_conversation", "next_task_step"]
type GradedOn = Literal["copy", "frozen", "separate"]
type Forfeit = Literal["container_destroyed", "grading_broken"]

TAKEN, GIVEN, SAMPLED, CONFIRM, CONFIRM_TAKEN = "taken", "given-", "sampled-", "confirm", "confirm-taken"
"""The names of arms. Two of them end in a number."""


class TaskKey(NamedTuple):
    """Names one task. The name alone does not: two different tasks can share it."""

    name: str
    checksum: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema."""
    is_terminal: bool = False


@dataclass(frozen=True)
class ToolResult:
    call_id: str
    tool_name: str
    output: str
    """What the policy is shown, errors included."""
    status: Literal["success", "error", "invalid"] = "success"
    """`invalid` is a call that was not run. A command that ran to its end is a success, whatever its exit code."""
    exit_code: int | None = None


@dataclass(frozen=True, kw_only=True)
class ModelCall:
    """What the server said of one reply. Token ids are its own, and are None where it gave none."""

    purpose: str = "action"
    prompt_reused: int | None = None
    """The prompt starts with this many ids of the last action's prompt and completion, which are not stored again."""
    prompt_token_ids: tuple[int, ...] | None = None
    """The rest of the prompt."""
    prompt_extends: bool | None = None
    """Whether it starts with all of those. None where there are no ids to compare."""
    completion_token_ids: tuple[int, ...] | None = None
    logprobs: tuple[float, ...] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    usage: str | None = None
    """As JSON."""
    finish_reason: str | None = None
    reasoning: str | None = None
    failures: tuple[str, ...] = ()
    """Why earlier tries of this request gave no reply."""
    text: str | None = None
    """The reply of a call that is no action."""


@dataclass(frozen=True)
class Grade:
    """The result of a grading: in mid-episode, of one task step, or of a whole episode."""

    reward: float | None = None
    """The one of `rewards` that counts. It is None where grading is off or failed."""
    rewards: dict[str, float] | None = None
    graded_on: GradedOn | None = None
    error: str | None = None
    """Why the verifier gave no reward."""
    disclosed: bool = False
    """Whether the policy was shown what the verifier printed."""
    output: str | None = None
    """The end of what the verifier printed."""
    forfeit: Forfeit | None = None
    """Set where the policy left nothing that can be graded, which counts as reward 0."""
    by_task_step: dict[str, dict[str, float] | None] | None = None

    @property
    def failed(self) -> bool:
        """Whether there is no reward, and the policy has not been shown to be the cause."""
        return self.error is not None and not self.forfeit

    def forfeited(self, forfeit: Forfeit, cause: str) -> "Grade":
        return Grade(graded_on=self.graded_on, error=cause, output=f"{self.output or ''}[{cause}]", forfeit=forfeit)


def reward_under(key: str | None, rewards: dict[str, float]) -> float | None:
    """Pick the reward that counts for a job with this `reward_key`. Without a key, a lone reward counts."""
    return rewards.get(key or (next(iter(rewards)) if len(rewards) == 1 else "reward"))


@dataclass(frozen=True)
class Turn:
    """One action and what came of it."""

    action: str
    """A command, or JSON for the other types."""
    observation: str
    exit_code: int | None
    """None when no command ran to its end: a plain submit, or a timeout."""
    seconds: float = 0.0
    """Time spent in the container, which counts against the trajectory's budget."""
    reply: str | None = None
    """The model's whole reply, where the action is only a part of it."""
    wait_seconds: float = 0.0
    """Time since the step before, without the engine's own. It counts too under `wall_clock`."""
    invalid_action: bool = False
    """The reply held no action, and `action` is what stands for it in the history."""
    extraction: str | None = None
    """What the extractor said about its work, as JSON."""
    tool_results: tuple[ToolResult, ...] = ()
    action_type: ActionType = "text"
    late: bool = False
    """The time was up, and nothing was run."""
    calls: tuple[ModelCall, ...] = ()
    """The last one chose the action."""
    memory: str | None = None
    """What the policy keeps for itself, as JSON."""
    check: Grade | None = None
    sequel: Sequel | None = None
    """How the episode went on from what would have been its end."""
    notice: str | None = None
    """What the policy was then told. For a new conversation, its whole instruction."""
    forced: bool = False
    """The policy did not choose it."""
    imported: bool = False
    """It was played elsewhere. Its exit code is not known, and its observation is all that the policy was told."""

    @property
    def restarts(self) -> bool:
        """Whether a new conversation follows."""
        return self.sequel in ("fresh_conversation", "next_task_step")

    @property
    def shown(self) -> str:
        return "\n\n".join(filter(None, [self.observation, self.notice]))

    @property
    def said(self) -> str:
        """The policy's side of this turn, as the history shows it."""
        return self.action if self.invalid_action else self.reply or self.action


class RewardType(StrEnum):
    STEP = "step"
    OUTCOME = "outcome"


@dataclass(frozen=True, kw_only=True)
class Signal:
    """One reward for one step."""

    name: str
    reward: float | None
    reward_type: RewardType = RewardType.STEP
    weight: float = 1.0
    feedback: str | None = None


@dataclass(frozen=True)
class Restore:
    """A way back to a state: the one planned when it was saved, or the one that a rollout took."""

    method: RestoreMethod
    faithful: bool | None
    """None where it cannot be told. Only True counts."""
    reason: str | None = None
    """Why no cheaper method served, or what this one loses."""


def then_replay(method: RestoreMethod) -> RestoreMethod:
    return method if method.endswith("replay") else cast(RestoreMethod, f"{method}+replay")


@dataclass(frozen=True)
class Fingerprint:
    """What a replay of a state must give again."""

    image_id: str
    files: str | None
    shell: str | None
    unseen: str | None
    """What else the state has, beside the files of its root filesystem and its shell."""
    tmpfs: tuple[str, ...] | None = None
    """Where all that is files in memory, their listing. Otherwise `unseen` cannot be compared."""
    sketch: str | None = field(default=None, compare=False, repr=False)
    """Of the files, to name those in which a replay differs."""

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> "Fingerprint":
        """As JSON gives it back, with a list for the tuple."""
        found = Fingerprint(**fields)
        return found if found.tmpfs is None else replace(found, tmpfs=tuple(found.tmpfs))


@dataclass(frozen=True)
class Risk:
    """What the probe found in a state and not after the trajectory's reset."""

    reasons: tuple[str, ...]
    ever: bool
    baseline: tuple[str, ...]


@dataclass(frozen=True)
class Checkpoint:
    """What saving a state leaves."""

    restore: Restore
    snapshot_id: str | None = None
    snapshot_step: int | None = None
    """The state's own, or for a method that ends in a replay an earlier one."""
    fingerprint: Fingerprint | None = None
    risk: Risk | None = None

    @property
    def is_snapshot(self) -> bool:
        return not self.restore.method.endswith("replay")

    @property
    def is_safe_start(self) -> bool:
        """Whether a replay can go on from its snapshot. One that already does so was given a faithful one."""
        return bool(self.snapshot_id and (self.restore.faithful or not self.is_snapshot))

    def by_replay(self) -> "Checkpoint":
        return Checkpoint(Restore("replay", None), fingerprint=self.fingerprint, risk=self.risk)


@dataclass(frozen=True)
class SavedState:
    """One non-terminal point of a collected trajectory."""

    state_id: str
    task: TaskKey
    rollout_id: str
    step: int
    parent_state_id: str | None
    checkpoint: Checkpoint
    check: Grade | None = None


@dataclass(frozen=True)
class RolloutSpec:
    """The identity of one rollout, fixed by the job before it runs."""

    rollout_id: str
    task: TaskKey
    policy_id: str
    index: int
    """Its number among the task's trajectories, or among its state's branches."""
    state: SavedState | None = None
    """Where a branch starts. None for a collection."""
    arm: str | None = None
    """Which of its state's groups of rollouts it is in. None for those of the state's value."""

    @property
    def first_step(self) -> int:
        return self.state.step if self.state else 0


@dataclass(frozen=True)
class Rollout:
    """A finished attempt at a rollout. It never has both a reward and an error."""

    spec: RolloutSpec
    stop_reason: StopReason
    attempts: int = 1
    reward: float | None = None
    rewards: dict[str, float] | None = None
    verifier_output: str | None = None
    error: str | None = None
    error_message: str | None = None
    blame: Blame | None = None
    """For an error, whether the policy may have caused it."""
    restore: Restore | None = None
    """How a branch reached its start, or how an interrupted collection was taken up again."""
    first_step: int = 0
    turns: tuple[Turn, ...] = ()
    """The turns from `first_step` on. Earlier ones were reported with saved states."""
    seconds: float = 0.0
    start_seconds: float = 0.0
    grade_seconds: float = 0.0
    signals: tuple[tuple[int, Signal], ...] = ()
    """Those of `extra_rewards` and tool monitoring, each with its step."""
    task_step_rewards: dict[str, dict[str, float] | None] | None = None
    graded_in_place: bool = False
    """Somewhere in its history, the tests ran in the container that the policy went on in."""
    diagnostic_feedback: bool = False
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    shared_network: bool = False
    node: str | None = None
    checkpoints: tuple[Checkpoint, ...] = ()
    """For a runner that captures or probes states: one for each of `turns`, as far as there was a container."""
