"""The keys of a job file's `branch`: from which states, with which first actions, and how often."""

from collections.abc import Container
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, model_validator

from llenvs_ray.core.params import MAX_STEPS, EnvParams
from llenvs_ray.core.policy_config import PolicyConfig, ScriptedCall
from llenvs_ray.core.records import RestoreChoice
from llenvs_ray.core.sections import Anchored, Count, Section, Whole

MAX_ROLLOUTS = 1_000_000
"""The most trajectories per task, and rollouts per state, that a job may ask for."""
_MAX_ACTIONS = 100
_Steps = Annotated[list[Whole], Field(min_length=1)]


class SomeStates(Section):
    every: Count | None = None
    """Steps 0, N, 2N and so on."""
    sample: Count | None = None
    """So many of each trajectory's states, chosen by the job's seed."""

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if (self.every is None) == (self.sample is None):
            raise ValueError("takes one of `every` and `sample`")
        return self


class ActionsConfig(Section):
    taken: StrictBool = False
    """Force the action that the trajectory took, with its reply."""
    given: Annotated[list[str | ScriptedCall], Field(max_length=_MAX_ACTIONS)] = []
    """Force each of these commands, or in tool mode also tool calls. The history shows the bare command as the policy's
    reply."""
    sampled: Annotated[Whole, Field(le=_MAX_ACTIONS)] = 0
    """Force so many draws from the branches' policy. Two can be the same."""


class BranchConfig(Section):
    model_config = ConfigDict(serialize_by_alias=True)

    source: Anchored | None = Field(None, alias="from")
    """An earlier dataset, whose states are branched in place of collecting new ones."""
    states: _Steps | Literal["all"] | SomeStates = "all"
    """Every non-terminal state, a list of step numbers, or a rule. Step 0 is the state after reset."""
    trajectories: Literal["all", "failed", "passed"] = "all"
    """Whose states are branched. A trajectory has passed with a reward of 1 or more."""
    actions: ActionsConfig = ActionsConfig()
    """First actions to force, for Q-values. Each gets rollouts of its own."""
    rollouts_per_state: Annotated[Count, Field(le=MAX_ROLLOUTS)] = 8
    """Rollouts behind each value, and behind each Q-value."""
    target_width: Annotated[float, Field(strict=True, ge=0.001, lt=1)] | None = None
    """Stop sampling a state once its interval is this narrow. `rollouts_per_state` is then the most."""
    search: Literal["bisect"] | None = None
    """Look for the step at which each failed trajectory lost its value."""
    discount: Annotated[float, Field(strict=True, gt=0, le=1)] = 1
    """The discount for each step in the table of advantages. Values are never discounted."""
    restore: RestoreChoice = "auto"
    """How a branch gets back to its state. `auto` takes the cheapest way that is faithful, state by state."""
    policy: PolicyConfig | None = None
    """Plays the branches, which inherit their state's conversation, remaining steps and remaining time. The default is
    the job's policy."""
    fresh_budget: StrictBool = False
    """Give a branch the whole `trajectory_timeout`, and not what its prefix left."""
    count_unfaithful: StrictBool = False
    """Play and count rollouts whose restore is not known to be faithful. Their rewards may be another state's."""

    @property
    def steps(self) -> Container[int]:
        """Those whose states may be branched."""
        if isinstance(self.states, list):
            return self.states
        return range(0, MAX_STEPS + 1, 1 if self.states == "all" else self.states.every or 1)

    @property
    def sample(self) -> int | None:
        return self.states.sample if isinstance(self.states, SomeStates) else None

    @property
    def repeats_actions(self) -> bool:
        """Whether it may force an action that a trajectory took."""
        return bool(self.actions.taken or self.search)

    @property
    def needs_finished_trajectory(self) -> bool:
        """Whether a trajectory must be finished before any of its states is branched."""
        return bool(self.sample or self.trajectories != "all" or self.repeats_actions)

    def why_unfit(self, params: EnvParams) -> str | None:
        by_reward = self.trajectories != "all" or self.target_width or self.search or self.actions != ActionsConfig()
        if by_reward and not params.verify:
            return "`branch.trajectories`, `actions`, `target_width` and `search` need rewards, and `verify` is off"
        if not params.tool_mode and any(isinstance(action, ScriptedCall) for action in self.actions.given):
            return "a tool call in `branch.actions.given` needs `tool_mode: true`"
        if isinstance(self.states, list) and max(self.states) >= params.max_steps:
            return f"branch.states has step {max(self.states)}, but max_steps is {params.max_steps}"
        return None

    @model_validator(mode="after")
    def _search_chooses_alone(self) -> Self:
        chooses = self.states != "all" or self.trajectories == "passed" or self.actions != ActionsConfig()
        if self.search and (chooses or self.target_width):
            raise ValueError(
                "`search` chooses its own rollouts from failed trajectories; "
                "remove `states`, `trajectories`, `actions` and `target_width`"
            )
        return self
