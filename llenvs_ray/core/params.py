"""The environment's settings, which a job file and `HarborAdapter.get_environment()` share."""

import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StrictBool,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from llenvs_ray.core.hooks import Hook, load_hook
from llenvs_ray.core.records import RestoreChoice
from llenvs_ray.core.sections import Anchored, Count, Seconds, Section, Several, Url, anchor

MAX_STEPS = 1_000_000
"""What `agent_timeout` leaves of the cap on steps."""
TASK_SOURCES = frozenset({"tasks", "dataset_path", "registry_path", "registry_url"})
OF_THE_MACHINE = frozenset({"image_store", "rootfs_mode", "pass_env", "ca_bundle", "setup_script"})
"""These may change when a job is resumed. The content of `setup_script` may not."""
TaskFault = Literal["oracle_fails", "passes_without_work"]
_HOME = Path.home()
"""Taken on import, because HOME points elsewhere while Ray starts."""
_TEXT_ONLY = (
    "text_exec_mode",
    "tmux_bootstrap_if_missing",
    "submit_keyword",
    "submit_match",
    "command_soft_timeout",
    "timeout_accounting",
    "answer_extractor",
    "invalid_action_text",
    "invalid_action_observation",
)


@dataclass(frozen=True, kw_only=True)
class HarborSnapshotOptions:
    """What CRIU may do for an exact snapshot."""

    __pydantic_config__ = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    file_locks: bool = True
    """Dump file locks. Otherwise a held lock makes the dump refuse."""
    tcp_established: bool = True
    """Dump open TCP connections. Otherwise one makes the dump refuse."""
    tcp_close: bool = False
    """Give copies their TCP connections closed. A copy that lost one is unfaithful."""
    ignore_volumes: bool = False
    """Changes nothing, because a container that can be dumped has no volumes."""


def _task(task: object, info: ValidationInfo) -> object:
    if isinstance(task, str | Path):
        return anchor(Path(task), info)
    if not all(hasattr(task, name) for name in ("name", "instruction", "config", "paths")):
        raise ValueError("should be a Harbor Task, or the path of a task's folder")
    return task


def _task_path(task: Any) -> str:
    return str(task if isinstance(task, Path) else task.paths.task_dir)


GivenTask = Annotated[
    Any, AfterValidator(_task), PlainSerializer(_task_path), WithJsonSchema({"type": "string", "format": "path"})
]


class EnvParams(Section):
    """The parameters of `HarborAdapter.get_environment()`."""

    tasks: Annotated[list[GivenTask], Field(min_length=1)] | None = None
    """Task folders, or in Python Harbor's `Task` objects. They keep their order, and win over `dataset_path` and
    `name`."""
    dataset_path: Annotated[Several[Anchored], Field(min_length=1)] | None = None
    """One task, a folder of tasks, or a list of those. Wins over `name`."""
    registry_path: Anchored | None = None
    """A Harbor `registry.json` in which to look `name` up."""
    registry_url: Url | None = None
    """The address of a `registry.json`. With neither this nor `registry_path`, Harbor's public registry is used."""
    environment_type: str = "podman"
    """`podman`, `podman-hpc`, `apptainer-hpc`, `gvisor`, or one of Harbor's environments. Harbor's own Podman is
    `harbor:podman`."""
    rootfs_mode: Literal["auto", "overlay", "sandbox"] = "auto"
    """Apptainer's root is an `overlay`, or a `sandbox`: a whole copy for each container, whose every save looks at
    every file. `auto` takes an overlay where one mounts."""
    pid_namespace: StrictBool = True
    """False lets an Apptainer container see and signal all your processes. Grading in mid-episode is then refused."""
    share_host_network: StrictBool = False
    """A task that wants a network gets the host's own, which needs no `/dev/net/tun`. Rollouts can then reach each
    other and the host's ports, and their rows have `shared_network`. Not for compose tasks or gVisor."""
    image_store: Anchored | None = None
    """A folder that all nodes see, for images and prepared tasks. The default is `$LLENVS_RAY_IMAGES`, or
    `~/.cache/llenvs-ray`."""
    pass_env: Several[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]] = []
    """Names of variables for builds and containers, such as `https_proxy` or `PIP_INDEX_URL`. The policy can read them,
    so a secret or an address with a password is refused."""
    ca_bundle: Anchored | None = None
    """A PEM file that replaces the trusted certificates of curl, git, apt, pip and OpenSSL, and adds to Node's. Like
    `pass_env`, it is in no image."""
    setup_script: Anchored | None = None
    """A script that `bash -e` runs as root in one more layer of every task's image. Use it to install what verifiers
    would download."""
    env_factory: Hook | None = None
    """A function from a Harbor task to a Harbor environment that is not started. Wins over `environment_type`."""
    verify_factory: Hook | None = None
    """A function from a Harbor task and its environment to a verifier."""
    tool_mode: StrictBool = False
    """Actions are tool calls. It refuses `text_exec_mode`, `tmux_bootstrap_if_missing`, `submit_*`, `answer_extractor`,
    `invalid_action_*`, `command_soft_timeout`, `trajectory_timeout` and `timeout_accounting`."""
    text_exec_mode: Literal["independent_exec", "tmux_session"] = "independent_exec"
    """A fresh shell for every step, or one terminal whose shell state lasts."""
    tmux_bootstrap_if_missing: StrictBool = False
    """For `tmux_session`, add tmux to an image that lacks it, in one cached build of 300 s at most. Only apt has been
    tried; apk, dnf, microdnf, yum and zypper are known."""
    max_steps: Count = 30
    """Steps in an episode, counting a branch's prefix and the submit."""
    submit_keyword: Annotated[str, Field(pattern=r"^\S(.*\S)?$")] = "SUBMIT"
    """The text that ends the episode."""
    submit_match: Literal["line", "contains"] = "line"
    """With `line` the keyword submits when alone on a line, outside a heredoc or quote, and the lines before it run
    first. With `contains` it submits wherever it is, and nothing runs."""
    answer_extractor: Hook | None = None
    """Finds the command in the policy's text. Where it finds none, nothing is run."""
    invalid_action_text: str | None = "[invalid action]"
    """Stands in the history for a text in which the extractor found no command. Null keeps the text."""
    invalid_action_observation: str | None = None
    """What the policy is told after a text without a command. The default is the extractor's hint."""
    exec_timeout: Seconds = 120
    """Seconds for one command. It is then stopped, and the episode goes on."""
    command_soft_timeout: Seconds | None = None
    """Seconds for one of the policy's commands. Replaces `exec_timeout` for those."""
    trajectory_timeout: Seconds | None = 900
    """Seconds for an episode, prefix included, or the task's agent timeout if that is less. Null lifts both."""
    timeout_accounting: Literal["exec_only", "wall_clock"] = "exec_only"
    """`exec_only` counts commands alone toward the episode's time. `wall_clock` also counts the time between them, and
    runs no action that comes too late. Restores, snapshots and extra rewards are free in both."""
    max_observation_chars: Count | None = 50_000
    """A longer observation loses its middle. Null means 4,000,000."""
    agent_timeout: Seconds | None = None
    """The policy's seconds, thinking included, in place of the task's. It lifts the defaults of `max_steps` and
    `trajectory_timeout`. A policy that runs out of time is graded."""
    continue_until_timeout: StrictBool | None = None
    """Go on after a submit whose reward is below 1. The default is the task's `[agent]` key of this name, or false."""
    continue_mode: Literal["fresh_conversation", "same_conversation"] = "fresh_conversation"
    """Whether the policy keeps its history when it goes on after a submit."""
    verifier_feedback: Literal["binary", "diagnostic"] = "binary"
    """Whether a policy that goes on only learns that it failed, or also the rewards and the verifier's output."""
    process_reward_steps: Count | None = None
    """Grade the state after every so many steps."""
    process_reward_seconds: Seconds | None = None
    """Grade the first state after every so many seconds of the policy's thinking and commands."""
    verify: StrictBool = True
    """False runs no tests, and needs none. Rewards are null, and there are no values."""
    verify_on_truncation: StrictBool = True
    """Grade an episode that ran out of steps, time or context. Otherwise its reward is 0."""
    show_tests: Several[str] = []
    """Shell patterns for the tasks whose tests have a process of the policy's read `/tests`. Those processes can then
    read the tests while they run, but still write neither them nor the reward. `validate` names such tasks."""
    extra_rewards: Several[Hook] = []
    """Functions that each give a signal for a step. Those are stored beside the verifier's reward."""
    state_capture_mode: RestoreChoice = "replay"
    """How every state is saved. In a job the default is `auto`, and `branch.restore` wins, unless that is `auto` and
    this names a kind of snapshot."""
    runtime_probing: StrictBool = False
    """Give the Python API's states their `fs_restore_risk_*` fields and a fingerprint. A job always stores both."""
    snapshot_artifact_root: Anchored | None = None
    """Where the Python API keeps snapshots. A job refuses it, and keeps them under `output`."""
    snapshot_options: HarborSnapshotOptions | None = None
    """What CRIU may do for an exact snapshot."""

    @property
    def shared_images(self) -> Path:
        return self.image_store or Path(os.environ.get("LLENVS_RAY_IMAGES") or _HOME / ".cache/llenvs-ray").resolve()

    @property
    def has_own_pids(self) -> bool:
        return self.pid_namespace or self.environment_type != "apptainer-hpc"

    @property
    def mode(self) -> str:
        return "tool_mode" if self.tool_mode else self.text_exec_mode

    @property
    def charges_thinking(self) -> bool:
        return self.timeout_accounting == "wall_clock" or (self.tool_mode and self.agent_timeout is not None)

    @property
    def has_process_rewards(self) -> bool:
        return bool(self.process_reward_steps or self.process_reward_seconds)

    @property
    def wants_tmux(self) -> bool:
        return self.tmux_bootstrap_if_missing and self.text_exec_mode == "tmux_session"

    def shows_tests_of(self, *names: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in names for pattern in self.show_tests)

    def check_hooks(self) -> None:
        """Raise `JobError` for one that cannot be loaded."""
        for hook in self.extra_rewards:
            load_hook(hook, "extra_rewards", "compute")
        for key, method in {"answer_extractor": "extract", "env_factory": None, "verify_factory": None}.items():
            if (hook := getattr(self, key)) is not None:
                load_hook(hook, key, method)

    @model_validator(mode="before")
    @classmethod
    def _default_caps(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if data.get("agent_timeout") is not None:
            clock = {} if data.get("tool_mode") is True else {"timeout_accounting": "wall_clock"}
            return {"max_steps": MAX_STEPS, "trajectory_timeout": None, **clock, **data}
        return {"trajectory_timeout": None, **data} if data.get("tool_mode") is True else data

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        given = [key for key in _TEXT_ONLY if getattr(self, key) != EnvParams.model_fields[key].default]
        given += ["trajectory_timeout"] if self.trajectory_timeout else []
        if self.tool_mode and given:
            raise ValueError(f"tool mode takes no {', '.join(f'`{key}`' for key in given)}, which only text mode has")
        if not self.verify and (self.continue_until_timeout or self.has_process_rewards):
            raise ValueError("`continue_until_timeout` and process rewards need the grading that `verify` turns off")
        return self


DEFAULT_PARAMS = EnvParams()


class EnvironmentConfig(Section):
    name: str | None = None
    """A dataset in Harbor's registry, as `name@version`."""
    adapter: Literal["harbor"] = "harbor"
    """The only adapter."""
    difficulties: Several[str] | None = None
    """Keep tasks of these difficulties. A task that states none has `n/a`."""
    include: Several[str] | None = None
    """Keep tasks whose name, or whose folder's name, matches one of these shell patterns."""
    exclude: Several[str] = []
    """Drop tasks whose name, or whose folder's name, matches one of these shell patterns."""
    reward_key: str | None = None
    """Which of the verifier's rewards is the outcome. The default is `reward`, or the only one. All are stored."""
    set_aside: Several[TaskFault] = []
    """Try each task first, and leave out those with one of these faults."""
    runtimes: dict[str, Several[str]] = {}
    """Another `environment_type` for the tasks that match its shell patterns, such as `{gvisor: [vault-*]}`."""
    params: EnvParams = EnvParams()
    """The parameters that `HarborAdapter.get_environment()` takes too."""

    def params_for(self, *names: str) -> EnvParams:
        """For the task that goes by these names. The first runtime that matches wins."""
        for kind, patterns in self.runtimes.items():
            if any(fnmatchcase(name, pattern) for name in names for pattern in patterns):
                return self.params.model_copy(update={"environment_type": kind})
        return self.params

    @model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if not (self.name or self.params.dataset_path or self.params.tasks):
            raise ValueError("needs `name` (a dataset in Harbor's registry) or `params.dataset_path` (a folder)")
        return self
