"""The keys of a job file's `policy`, by its `type`."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, StrictBool, model_validator

from llenvs_ray.core.hooks import Hook
from llenvs_ray.core.ids import digest
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.sections import Amount, Count, Seconds, Section, Several, Url, Whole

_PLUMBING = {
    *("latency_sec", "base_url", "api_key_env", "timeout_sec"),
    *("max_concurrency", "max_retries", "max_outage_sec", "token_ids"),
}
_SET_BY_THE_ENGINE = {"model", "messages", "tools", "seed", "stream", "n", "temperature", "top_p", "max_tokens", "stop"}
_SECRET_ENDINGS = ("api_key", "apikey", "access_key", "auth_token", "hf_token", "secret", "password", "authorization")


class _Policy(Section):
    @property
    def identity(self) -> dict[str, Any]:
        """All that shapes the policy's actions, and nothing about where or how fast it runs."""
        return self.model_dump(mode="json", exclude=_PLUMBING)

    @property
    def policy_id(self) -> str:
        """Defaults are left out, so a key that is added to the model leaves existing ids as they are."""
        fields = type(self).model_fields
        chosen = {key: value for key, value in self.identity.items() if value != fields[key].default}
        return f"{chosen['type']}-{digest(chosen)[:12]}"

    @property
    def variables(self) -> set[str]:
        """Those of the environment that it reads."""
        return set()

    def why_unfit(self, params: EnvParams) -> str | None:
        """Why this policy cannot play in such an environment."""
        return None


class ScriptedCall(Section):
    name: str
    """The tool's name."""
    arguments: dict[str, JsonValue] = {}
    """The tool's arguments, by name."""


class ScriptedConfig(_Policy):
    type: Literal["scripted"]
    """Plays given commands, with no model."""
    commands: list[str | ScriptedCall]
    """Played from the first, wherever the rollout starts. Then the policy submits. Tool mode also takes tool calls."""
    latency_sec: Amount = 0
    """A pause before each action, in place of a model's thinking."""

    def why_unfit(self, params: EnvParams) -> str | None:
        if not params.tool_mode and any(isinstance(command, ScriptedCall) for command in self.commands):
            return "a scripted tool call needs `tool_mode: true`"
        return None


class OracleConfig(_Policy):
    type: Literal["oracle"]
    """Plays the task's reference solution, with no model."""
    noise: Annotated[Amount, Field(le=1)] = 0
    """The probability of skipping each command of the reference solution."""


class ModelConfig(_Policy):
    model: str
    """The name that the server knows the model by, or for litellm `provider/name`."""
    base_url: Several[Url] = []
    """An OpenAI-compatible server, such as `http://localhost:8000/v1`, or several that have the same model."""
    api: Literal["chat", "litellm", "responses"] = "chat"
    """Chat completions; any provider, through litellm; or the Responses API, through litellm."""
    revision: str | None = None
    """Your label for the weights behind `model`. It only enters `policy_id`."""
    temperature: Amount | None = 1
    """Sampling temperature. It is always sent, so a server's own default does not apply. Null sends none."""
    top_p: Annotated[float, Field(strict=True, gt=0, le=1)] | None = 1
    """Nucleus sampling mass. Null sends none."""
    max_tokens: Count | None = None
    """Tokens in one reply. The default is the server's."""
    stop: Several[str] = []
    """Texts that end a reply."""
    extra_body: dict[str, JsonValue] = {}
    """More fields for each request, such as `top_k`."""
    token_ids: StrictBool | None = None
    """True stops the job unless the server gives token ids, and false asks for neither ids nor logprobs. The default
    asks, and does without where the server refuses."""
    api_key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None = None
    """The name of the variable that holds the key. The default is OPENAI_API_KEY, or for litellm the provider's."""
    timeout_sec: Seconds = 600
    """Seconds for one request."""
    max_concurrency: Count | None = None
    """Requests at once, over all actors. The default is one for each container. Each node gets at least one."""
    max_retries: Whole = 4
    """Further tries of a request that failed."""
    max_outage_sec: Amount = 600
    """How long to wait while no server answers."""

    @property
    def key_variable(self) -> str | None:
        return self.api_key_env or ("OPENAI_API_KEY" if self.api == "chat" else None)

    @property
    def variables(self) -> set[str]:
        prefix = f"{self.model.partition('/')[0].partition('_')[0].upper()}_"
        providers = {name for name in os.environ if name.startswith(prefix)} if self.api != "chat" else set()
        return providers | ({self.key_variable} if self.key_variable else set())

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        if self.api == "chat" and not self.base_url:
            raise ValueError("needs a `base_url`, or `api: litellm` for a provider that litellm knows")
        if self.api != "chat" and "/" not in self.model:
            raise ValueError(f"with `api: {self.api}`, write `model` as provider/name, such as openai/{self.model}")
        if taken := sorted(_SET_BY_THE_ENGINE & self.extra_body.keys()):
            raise ValueError(f"`extra_body` cannot hold `{taken[0]}`, which the engine or another key sets")
        _refuse_keys("extra_body", self.extra_body)
        return self


class OpenAIConfig(ModelConfig):
    type: Literal["openai"]
    """A model that gives one command, or native tool calls, in each reply."""
    system_prompt: str | None = None
    """Replaces the built-in prompt."""
    history: Whole | None = None
    """How many of the newest turns the model is shown, after the instruction. The default is all."""


class TerminusConfig(ModelConfig):
    type: Literal["terminus-2"]
    """A model that types into a terminal, by Terminus-2's protocol."""
    parser: Literal["json", "xml"] = "json"
    """The form of the model's replies."""
    summarize: StrictBool = True
    """Hand the work over to a new context when this one is full. Otherwise an overflow ends the episode."""
    context_tokens: Count | None = None
    """The model's context length. Without it, a handoff waits for the server to refuse a prompt."""
    summarize_below_tokens: Whole = 8000
    """Hand over once fewer tokens than this are free."""

    def why_unfit(self, params: EnvParams) -> str | None:
        return None if params.mode == "tmux_session" else "`terminus-2` needs `text_exec_mode: tmux_session`"

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.summarize and self.context_tokens and self.summarize_below_tokens >= self.context_tokens:
            raise ValueError("`summarize_below_tokens` should be less than `context_tokens`")
        return self


class PythonConfig(_Policy):
    type: Literal["python"]
    """A class of your own."""
    import_path: Hook
    """A class with a method `act`, as `module:Class`."""
    kwargs: dict[str, JsonValue] = {}
    """For its constructor."""
    revision: str | None = None
    """Your label for its code. It only enters `policy_id`."""

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        _refuse_keys("kwargs", self.kwargs)
        return self


class HarborAgentConfig(_Policy):
    type: Literal["harbor"]
    """One of Harbor's agents, run whole."""
    agent: str
    """The name of one of Harbor's agents, or `module:Class`."""
    model: str | None = None
    """The model's name, for its constructor."""
    kwargs: dict[str, JsonValue] = {}
    """More arguments for its constructor."""
    env: dict[str, str] = {}
    """Variables for its commands. A value of `${NAME}` comes from this machine."""
    revision: str | None = None
    """Your label for the agent and its weights. It only enters `policy_id`."""

    @property
    def variables(self) -> set[str]:
        """An agent can read any."""
        return {name for name in os.environ if not name.startswith("RAY_")}

    def why_unfit(self, params: EnvParams) -> str | None:
        if params.tool_mode or params.has_process_rewards:
            return "an agent of Harbor's runs whole, so it takes neither `tool_mode` nor process rewards"
        return None

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        _refuse_keys("kwargs", self.kwargs)
        _refuse_keys("env", {name: value for name, value in self.env.items() if not value.startswith("${")})
        return self


PolicyConfig = Annotated[
    ScriptedConfig | OracleConfig | OpenAIConfig | TerminusConfig | PythonConfig | HarborAgentConfig,
    Field(discriminator="type"),
]


def _refuse_keys(section: str, values: dict[str, JsonValue]) -> None:
    for name, value in values.items():
        if isinstance(value, dict):
            _refuse_keys(f"{section}.{name}", value)
        elif isinstance(value, list):
            for item in value:
                _refuse_keys(section, {name: item})
        elif isinstance(value, str) and name.lower().replace("-", "_").endswith(_SECRET_ENDINGS):
            raise ValueError(f"`{section}.{name}` would be stored in the manifest; keep the secret in a variable")
