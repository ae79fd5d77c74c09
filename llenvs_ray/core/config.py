"""The job file's keys, declared once."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from llenvs_ray.core.ids import digest
from llenvs_ray.core.records import RestoreChoice

MAX_ROLLOUTS = 1_000_000
"""The most trajectories per task, and rollouts per state, that a job may ask for."""


def _anchor(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path()
    return (folder / path.expanduser()).resolve()


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | Path) else value


def _no_credentials(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if scheme not in ("http", "https") or not rest:
        raise ValueError("should start with http:// or https://")
    if "@" in rest.partition("/")[0]:
        raise ValueError("should hold no credentials, because it is stored in the manifest")
    return url


Anchored = Annotated[Path, AfterValidator(_anchor)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Url = Annotated[str, AfterValidator(_no_credentials)]
Count = Annotated[int, Field(strict=True, ge=1)]
Seconds = Annotated[float, Field(strict=True, gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _may_be_empty(cls, data: object) -> object:
        """YAML reads a section whose keys are all commented out as null."""
        return {} if data is None else data


class EnvParams(Section):
    """The parameters of `HarborAdapter.get_environment()`."""

    dataset_path: Annotated[list[Anchored], BeforeValidator(_as_list), Field(min_length=1)] | None = None
    """One task, a folder of tasks, or a list of those. Wins over `name`."""
    registry_path: Anchored | None = None
    """A Harbor `registry.json` in which to look `name` up."""
    registry_url: Url | None = None
    """The address of such a file. With neither, Harbor's public registry is used."""
    environment_type: Literal["podman"] = "podman"
    """The container runtime."""
    text_exec_mode: Literal["independent_exec", "tmux_session"] = "independent_exec"
    """A fresh shell for every step, or one terminal whose shell state lasts."""
    max_steps: Count = 30
    """Steps in an episode, counting a branch's prefix and the submit."""
    submit_keyword: Annotated[str, Field(pattern=r"^\S(.*\S)?$")] = "SUBMIT"
    """Ends the episode when it stands alone on a line, outside any heredoc or quote."""
    exec_timeout: Seconds = 120
    """Seconds for one command."""
    command_soft_timeout: Seconds | None = None
    """Seconds for one of the policy's commands. Replaces `exec_timeout` for those."""
    trajectory_timeout: Seconds | None = 900
    """Seconds for all commands of an episode, prefix included. The task's agent timeout applies where it is less."""
    max_observation_chars: Annotated[int, Field(strict=True, ge=100)] | None = 50_000
    """Longer output loses its middle."""
    verify_on_truncation: bool = True
    """Grade an episode that ran out of steps, time or context. Otherwise its reward is 0."""


class EnvironmentConfig(Section):
    name: str | None = None
    """A dataset in Harbor's registry, as `name@version`."""
    adapter: Literal["harbor"] = "harbor"
    """The only adapter."""
    difficulties: Names | None = None
    """Keep tasks of these difficulties. A task that states none has `n/a`."""
    include: Names | None = None
    """Keep tasks whose name matches one of these shell patterns."""
    exclude: Names = []
    """Drop tasks whose name matches one of these shell patterns."""
    reward_key: str | None = None
    """Which of the verifier's rewards is the outcome. The default is `reward`, or the only one."""
    params: EnvParams = EnvParams()

    @model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if self.name is None and self.params.dataset_path is None:
            raise ValueError("needs `name` (a dataset in Harbor's registry) or `params.dataset_path` (a folder)")
        return self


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


class ScriptedConfig(_Policy):
    type: Literal["scripted"]
    commands: list[str]
    """Played from the first, wherever the rollout starts. Then the policy submits."""
    latency_sec: Annotated[float, Field(strict=True, ge=0)] = 0
    """A pause before each action, in place of a model's thinking."""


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


PolicyConfig = Annotated[ScriptedConfig | OracleConfig | OpenAIConfig, Field(discriminator="type")]


class CollectConfig(Section):
    trajectories_per_task: Annotated[Count, Field(le=MAX_ROLLOUTS)] = 1
    """May be raised on an existing output folder."""


class BranchConfig(Section):
    states: Annotated[list[Annotated[int, Field(strict=True, ge=0)]], Field(min_length=1)] | Literal["all"] = "all"
    """Every non-terminal state, or a list of step numbers. Step 0 is the state after reset."""
    rollouts_per_state: Annotated[Count, Field(le=MAX_ROLLOUTS)] = 8
    """May be raised on an existing output folder."""
    restore: RestoreChoice = "auto"
    """How a branch gets back to its state."""
    policy: PolicyConfig | None = None
    """The default is the job's policy."""

    def covers(self, step: int) -> bool:
        return self.states == "all" or step in self.states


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
    cluster: ClusterConfig = ClusterConfig()

    @property
    def branch_policy(self) -> PolicyConfig:
        return self.branch.policy if self.branch and self.branch.policy else self.policy

    @model_validator(mode="after")
    def _states_exist(self) -> Self:
        limit = self.environment.params.max_steps
        if self.branch and self.branch.states != "all" and max(self.branch.states) >= limit:
            raise ValueError(f"branch.states has step {max(self.branch.states)}, but max_steps is {limit}")
        return self
