"""The job file's keys, declared once. The environment's are in `params`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from llenvs_ray.core.ids import digest
from llenvs_ray.core.params import EnvironmentConfig, EnvParams
from llenvs_ray.core.records import RestoreChoice
from llenvs_ray.core.sections import Anchored, Count, Seconds, Section, Url

MAX_ROLLOUTS = 1_000_000
"""The most trajectories per task, and rollouts per state, that a job may ask for."""


class _Policy(Section):
    @property
    def identity(self) -> dict[str, Any]:
        """All that shapes the policy's actions, and nothing about where or how fast it runs."""
        return self.model_dump(mode="json", exclude={"latency_sec", "base_url", "api_key_env", "timeout_sec"})

    @property
    def policy_id(self) -> str:
        """Defaults are left out, so a key that is added to the model leaves existing ids as they are."""
        fields = type(self).model_fields
        chosen = {key: value for key, value in self.identity.items() if value != fields[key].default}
        return f"{chosen['type']}-{digest(chosen)[:12]}"

    def why_unfit(self, params: EnvParams) -> str | None:
        """Why this policy cannot play in such an environment."""
        return None


class ScriptedCall(Section):
    name: str
    arguments: dict[str, JsonValue] = {}


class ScriptedConfig(_Policy):
    type: Literal["scripted"]
    commands: list[str | ScriptedCall]
    """Played from the first, wherever the rollout starts. Then the policy submits. Tool mode also takes tool calls."""
    latency_sec: Annotated[float, Field(strict=True, ge=0)] = 0
    """A pause before each action, in place of a model's thinking."""

    def why_unfit(self, params: EnvParams) -> str | None:
        if not params.tool_mode and any(isinstance(command, ScriptedCall) for command in self.commands):
            return "a scripted tool call needs `tool_mode: true`"
        return None


class OracleConfig(_Policy):
    type: Literal["oracle"]
    noise: Annotated[float, Field(strict=True, ge=0, le=1)] = 0
    """The probability of skipping each command of the reference solution."""


class OpenAIConfig(_Policy):
    type: Literal["openai"]
    base_url: Url
    """An OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    model: str
    """The name that the server knows the model by."""
    revision: str | None = None
    """Your label for the weights behind `model`. It only enters `policy_id`."""
    system_prompt: str | None = None
    """Replaces the built-in prompt."""
    history: Annotated[int, Field(strict=True, ge=0)] | None = None
    """How many of the newest turns the model is shown, after the instruction. The default is all."""
    temperature: Annotated[float, Field(strict=True, ge=0)] = 1
    """Sampling temperature."""
    top_p: Annotated[float, Field(strict=True, gt=0, le=1)] = 1
    """Nucleus sampling mass."""
    max_tokens: Count | None = None
    """Tokens in one reply. The default is the server's."""
    api_key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "OPENAI_API_KEY"
    """The name of the environment variable that holds the key, if the server needs one."""
    timeout_sec: Seconds = 600
    """Seconds for one request."""

    def why_unfit(self, params: EnvParams) -> str | None:
        return "the `openai` policy plays in text mode only" if params.tool_mode else None


PolicyConfig = Annotated[ScriptedConfig | OracleConfig | OpenAIConfig, Field(discriminator="type")]


class CollectConfig(Section):
    trajectories_per_task: Annotated[Count, Field(le=MAX_ROLLOUTS)] = 1
    """May be raised on an existing output folder."""


class BranchConfig(Section):
    model_config = ConfigDict(serialize_by_alias=True)

    source: Anchored | None = Field(None, alias="from")
    """An earlier dataset, whose states are branched in place of collecting new ones."""
    states: Annotated[list[Annotated[int, Field(strict=True, ge=0)]], Field(min_length=1)] | Literal["all"] = "all"
    """Every non-terminal state, or a list of step numbers. Step 0 is the state after reset."""
    rollouts_per_state: Annotated[Count, Field(le=MAX_ROLLOUTS)] = 8
    """May be raised on an existing output folder."""
    restore: RestoreChoice = "auto"
    """How a branch gets back to its state."""
    policy: PolicyConfig | None = None
    """The default is the job's policy."""
    fresh_budget: bool = False
    """Give a branch the whole `trajectory_timeout`, and not what its prefix left."""

    count_unfaithful: Annotated[bool, Field(strict=True)] = False
    """Let rollouts whose restore was not faithful into the values. May change on an existing output folder."""

    def covers(self, step: int) -> bool:
        return self.states == "all" or step in self.states


class SnapshotsConfig(Section):
    quota_gb: Annotated[float, Field(strict=True, gt=0)] | None = None
    """The most that the dataset's snapshots may take. Further states start from an earlier one, and replay the rest."""
    keep: Literal["all", "needed"] = "all"
    """`needed` removes a trajectory's snapshots once all its branches are stored."""
    cache_gb: Annotated[float, Field(strict=True, ge=0)] = 20
    """The most that this node keeps unpacked beyond what live containers stand on."""
    with_images: Annotated[bool, Field(strict=True)] = False
    """Also store the task images, without which another machine can only replay."""

    @property
    def quota_bytes(self) -> int | None:
        return None if self.quota_gb is None else round(self.quota_gb * 1e9)

    @property
    def cache_bytes(self) -> int:
        return round(self.cache_gb * 1e9)


class ClusterConfig(Section):
    max_containers: Count | None = None
    """Live containers at once. The default follows this machine's CPUs and memory."""
    address: str | None = None
    """A running Ray cluster with a node on this machine. The default is an embedded one."""


class Job(Section):
    output: Anchored
    """The dataset's folder."""
    seed: Annotated[int, Field(strict=True)] = 0
    """Every rollout's id and seeds derive from it."""
    environment: EnvironmentConfig
    policy: PolicyConfig
    """Plays the collected trajectories."""
    collect: CollectConfig = CollectConfig()
    branch: BranchConfig | None = None
    """Leave out to only collect."""
    snapshots: SnapshotsConfig = SnapshotsConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def source(self) -> Path | None:
        return self.branch.source if self.branch else None

    @property
    def branch_policy(self) -> PolicyConfig:
        return self.branch.policy if self.branch and self.branch.policy else self.policy

    @property
    def restore(self) -> RestoreChoice:
        """How branched states are saved. `state_capture_mode` decides where `branch.restore` leaves it open."""
        mode = self.environment.params.state_capture_mode
        return self.branch.restore if self.branch and (self.branch.restore != "auto" or mode == "replay") else mode

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        params = self.environment.params
        if why := self.policy.why_unfit(params) or self.branch_policy.why_unfit(params):
            raise ValueError(why)
        if params.snapshot_artifact_root:
            raise ValueError("a job keeps its snapshots under `output`; remove `snapshot_artifact_root`")
        if self.source == self.output:
            raise ValueError("`branch.from` is the job's own `output`; choose a new one")
        if self.source and self.collect != CollectConfig():
            raise ValueError("a job with `branch.from` collects nothing; remove `collect`")
        limit = params.max_steps
        if self.branch and self.branch.states != "all" and max(self.branch.states) >= limit:
            raise ValueError(f"branch.states has step {max(self.branch.states)}, but max_steps is {limit}")
        return self
