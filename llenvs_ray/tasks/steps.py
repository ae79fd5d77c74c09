"""A task as a sequence of task steps, each with its own instruction and tests.

A task without Harbor's `[[steps]]` has one task step. Elsewhere in the engine, a plain "step" is one action of the
policy.
"""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from harbor.models.task.artifacts import with_convention_entry
from harbor.models.task.config import ArtifactConfig, HealthcheckConfig, StepConfig, VerifierConfig
from harbor.models.task.task import Task as HarborTask
from harbor.models.task.verifier_mode import VerifierEnvironmentDefinition, resolve_verifier_environment_definition


@dataclass(frozen=True, kw_only=True)
class TaskStep:
    name: str | None
    """None for a task without steps."""
    instruction: str
    agent_timeout: float | None
    agent_user: str | int | None
    verifier: VerifierConfig
    """The step's verifier settings, merged with those that it inherits from the task."""
    separate_verifier: VerifierEnvironmentDefinition | None
    """The container that grades the step, if that is not the policy's own."""
    artifacts: tuple[ArtifactConfig, ...]
    solution: Path
    workdir: Path | None
    """A folder that is uploaded before the step starts. If it holds a `setup.sh`, that is then run."""
    healthcheck: HealthcheckConfig | None
    min_reward: dict[str, float]


def load_steps(task: HarborTask) -> tuple[TaskStep, ...]:
    return tuple(_load_step(task, step) for step in task.config.steps or ()) or (_load_step(task, None),)


def read_continue_until_timeout(task: HarborTask) -> bool:
    """Read `[agent] continue_until_timeout` from task.toml. The LHTB benchmark defines it, and Harbor drops it."""
    agent = tomllib.loads(task.paths.config_path.read_text(encoding="utf-8")).get("agent", {})
    if not isinstance(wanted := agent.get("continue_until_timeout", False), bool):
        raise ValueError(f"task.toml: agent.continue_until_timeout should be true or false, not {wanted!r:.40}")
    return wanted


def _load_step(task: HarborTask, step: StepConfig | None) -> TaskStep:
    config, paths = task.config, task.paths
    step_config = step or StepConfig(name="whole")
    separate = resolve_verifier_environment_definition(config, paths, step)
    inherited = {
        "env": (separate.config.env if separate else {}) | config.verifier.env | step_config.verifier.env,
        "user": _or_inherited(step_config.verifier.user, config.verifier.user),
        "network_mode": _or_inherited(step_config.verifier.network_mode, config.verifier.network_mode),
        "allowed_hosts": _or_inherited(step_config.verifier.allowed_hosts, config.verifier.allowed_hosts),
        "collect": [*config.verifier.collect, *step_config.verifier.collect],
    }
    artifacts = with_convention_entry([*config.artifacts, *step_config.artifacts], convention_source="/logs/artifacts")
    threshold = {} if step_config.min_reward is None else step_config.min_reward
    solutions = [paths.step_solution_dir(step.name)] if step else []
    return TaskStep(
        name=step.name if step else None,
        instruction=(task.step_instruction(step.name) if step else task.instruction).removeprefix("\ufeff"),
        agent_timeout=_or_inherited(step_config.agent.timeout_sec, config.agent.timeout_sec),
        agent_user=_or_inherited(step_config.agent.user, config.agent.user),
        verifier=(step or config).verifier.model_copy(update=inherited),
        separate_verifier=separate,
        artifacts=tuple(artifacts),
        solution=next(filter(Path.exists, solutions), paths.solution_dir),
        workdir=paths.step_workdir_dir(step.name) if step else None,
        healthcheck=step_config.healthcheck,
        min_reward=threshold if isinstance(threshold, dict) else {"reward": threshold},
    )


def _or_inherited[T](step_config: T | None, inherited: T | None) -> T | None:
    return inherited if step_config is None else step_config
