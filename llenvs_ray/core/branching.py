"""The `branch` section of a job file: which states get rollouts, with which first actions, and how many."""

from collections.abc import Container
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, model_validator

from llenvs_ray.core.params import MAX_STEPS, EnvParams
from llenvs_ray.core.policy_config import PolicyConfig, ScriptedCall
from llenvs_ray.core.sections import NonNegativeInt, PositiveInt, ResolvedPath, Section
from llenvs_ray.core.states import RestoreChoice

MAX_ROLLOUTS = 1_000_000
"""The most trajectories per task, and the most rollouts per state, that a job may ask for."""
_MAX_ACTIONS = 100
_Steps = Annotated[list[NonNegativeInt], Field(min_length=1)]


class StateRule(Section):
    every: PositiveInt | None = None
    """Branch from every Nth state of a trajectory: steps 0, N, 2N and so on."""
    sample: PositiveInt | None = None
    """Branch from this many states of each trajectory, chosen at random with the job's seed."""

    @model_validator(mode="after")
    def _check_one_rule(self) -> Self:
        if (self.every is None) == (self.sample is None):
            raise ValueError("takes one of `every` and `sample`")
        return self


class ActionsConfig(Section):
    taken: StrictBool = False
    """Force the action that the trajectory took at this state, together with the reply that contained it."""
    given: Annotated[list[str | ScriptedCall], Field(max_length=_MAX_ACTIONS)] = []
    """Force each of these commands. In tool mode, an item can also be a tool call. The conversation shows the bare
    command as the policy's reply."""
    sampled: Annotated[NonNegativeInt, Field(le=_MAX_ACTIONS)] = 0
    """Sample this many actions from the branches' policy, and force each of them. Two samples can be the same
    action."""


class BranchConfig(Section):
    model_config = ConfigDict(serialize_by_alias=True)

    source: ResolvedPath | None = Field(None, alias="from")
    """The folder of an earlier dataset. The job branches from that dataset's states instead of collecting new
    trajectories."""
    states: _Steps | Literal["all"] | StateRule = "all"
    """Which states of a trajectory to branch from: `all` non-terminal states, a list of step numbers, or a rule. Step 0
    is the state after reset, before any action."""
    trajectories: Literal["all", "failed", "passed"] = "all"
    """Which trajectories to branch from. A trajectory has `passed` if its reward is 1 or more."""
    actions: ActionsConfig = ActionsConfig()
    """Actions to force as the first step of a branch, in order to estimate their Q-values. Each action gets its own
    rollouts."""
    rollouts_per_state: Annotated[PositiveInt, Field(le=MAX_ROLLOUTS)] = 8
    """How many rollouts are played for each state's value, and for each Q-value."""
    target_width: Annotated[float, Field(strict=True, ge=0.001, lt=1)] | None = None
    """Stop sampling a state once its 95% confidence interval is this narrow. `rollouts_per_state` is then the upper
    limit."""
    search: Literal["bisect"] | None = None
    """With `bisect`, run a binary search for the step at which each failed trajectory lost its value."""
    discount: Annotated[float, Field(strict=True, gt=0, le=1)] = 1
    """The discount factor per step in the `advantages` table. Values are never discounted."""
    restore: RestoreChoice = "auto"
    """How a branch's container is brought back to its state. For each state, `auto` takes the cheapest method that is
    faithful, which means that it gives the same state again."""
    policy: PolicyConfig | None = None
    """The policy that plays the branches. The default is the job's `policy`. A branch inherits its state's
    conversation, remaining steps and remaining time."""
    fresh_budget: StrictBool = False
    """Give each branch the whole `trajectory_timeout`, instead of the time that was left at its state."""
    count_unfaithful: StrictBool = False
    """Play and count rollouts even if their restore is not known to be faithful. Their rewards may then belong to a
    different state."""

    @property
    def steps(self) -> Container[int]:
        """The step numbers of the states that may be branched."""
        if isinstance(self.states, list):
            return self.states
        return range(0, MAX_STEPS + 1, 1 if self.states == "all" else self.states.every or 1)

    @property
    def sample(self) -> int | None:
        return self.states.sample if isinstance(self.states, StateRule) else None

    @property
    def repeats_actions(self) -> bool:
        """Whether the job may force an action that a trajectory took."""
        return bool(self.actions.taken or self.search)

    @property
    def needs_finished_trajectory(self) -> bool:
        """Whether a trajectory must be finished before any of its states is branched."""
        return bool(self.sample or self.trajectories != "all" or self.repeats_actions)

    def why_incompatible(self, params: EnvParams) -> str | None:
        """Explain why this section cannot be used with these environment parameters, or return None if it can."""
        needs_rewards = (
            self.trajectories != "all" or self.target_width or self.search or self.actions != ActionsConfig()
        )
        if needs_rewards and not params.verify:
            return "`branch.trajectories`, `actions`, `target_width` and `search` need rewards, and `verify` is off"
        if not params.tool_mode and any(isinstance(action, ScriptedCall) for action in self.actions.given):
            return "a tool call in `branch.actions.given` needs `tool_mode: true`"
        if isinstance(self.states, list) and max(self.states) >= params.max_steps:
            return f"branch.states has step {max(self.states)}, but max_steps is {params.max_steps}"
        return None

    @model_validator(mode="after")
    def _check_search_has_no_selection(self) -> Self:
        has_selection = self.states != "all" or self.trajectories == "passed" or self.actions != ActionsConfig()
        if self.search and (has_selection or self.target_width):
            raise ValueError(
                "`search` chooses its own rollouts from failed trajectories; "
                "remove `states`, `trajectories`, `actions` and `target_width`"
            )
        return self
