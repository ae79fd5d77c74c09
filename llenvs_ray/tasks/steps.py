"""A task as a sequence of parts: Harbor's steps, or the whole task as one. A "step" here is always an action."""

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
    """With what the step inherits from the task."""
    separate: VerifierEnvironmentDefinition | None
    artifacts: tuple[ArtifactConfig, ...]
    solution: Path
    workdir: Path | None
    """Uploaded before it starts. A `setup.sh` in it is then run."""
    healthcheck: HealthcheckConfig | None
    min_reward: dict[str, float]


def steps_of(task: HarborTask) -> tuple[TaskStep, ...]:
    return tuple(_part(task, step) for step in task.config.steps or ()) or (_part(task, None),)


def continues(task: HarborTask) -> bool:
    """Harbor drops this key of LHTB's, so the file is read again."""
    agent = tomllib.loads(task.paths.config_path.read_text(encoding="utf-8")).get("agent", {})
    if not isinstance(wanted := agent.get("continue_until_timeout", False), bool):
        raise ValueError(f"task.toml: agent.continue_until_timeout should be true or false, not {wanted!r:.40}")
    return wanted


def _part(task: HarborTask, step: StepConfig | None) -> TaskStep:
    config, paths = task.config, task.paths
    own = step or StepConfig(name="whole")
    separate = resolve_verifier_environment_definition(config, paths, step)
    inherited = {
        "env": (separate.config.env if separate else {}) | config.verifier.env | own.verifier.env,
        "user": _first(own.verifier.user, config.verifier.user),
        "network_mode": _first(own.verifier.network_mode, config.verifier.network_mode),
        "allowed_hosts": _first(own.verifier.allowed_hosts, config.verifier.allowed_hosts),
        "collect": [*config.verifier.collect, *own.verifier.collect],
    }
    artifacts = with_convention_entry([*config.artifacts, *own.artifacts], convention_source="/logs/artifacts")
    threshold = {} if own.min_reward is None else own.min_reward
    solutions = [paths.step_solution_dir(step.name)] if step else []
    return TaskStep(
        name=step.name if step else None,
        instruction=(task.step_instruction(step.name) if step else task.instruction).removeprefix("\ufeff"),
        agent_timeout=_first(own.agent.timeout_sec, config.agent.timeout_sec),
        agent_user=_first(own.agent.user, config.agent.user),
        verifier=(step or config).verifier.model_copy(update=inherited),
        separate=separate,
        artifacts=tuple(artifacts),
        solution=next(filter(Path.exists, solutions), paths.solution_dir),
        workdir=paths.step_workdir_dir(step.name) if step else None,
        healthcheck=own.healthcheck,
        min_reward=threshold if isinstance(threshold, dict) else {"reward": threshold},
    )


def _first[T](own: T | None, inherited: T | None) -> T | None:
    return inherited if own is None else own
