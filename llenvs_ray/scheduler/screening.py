"""Whether a task's reward means anything here: its reference solution must pass, and doing nothing must not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from llenvs_ray.actors.messages import Work
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError, VerifierError
from llenvs_ray.core.ids import digest
from llenvs_ray.core.params import OF_THE_MACHINE, EnvParams
from llenvs_ray.core.policy_config import OracleConfig, PolicyConfig, ScriptedConfig
from llenvs_ray.core.records import Rollout, RolloutSpec, TaskKey
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import is_own
from llenvs_ray.scheduler.batch import Batch, Request
from llenvs_ray.scheduler.driver import Driver
from llenvs_ray.tasks.task import Task

type Verdict = Literal["sound", "oracle_fails", "passes_without_work", "no_oracle", "untried"]
_POLICIES: tuple[PolicyConfig, ...] = (OracleConfig(type="oracle"), ScriptedConfig(type="scripted", commands=[]))
_KEPT = (
    *OF_THE_MACHINE,
    *("environment_type", "env_factory", "verify_factory", "pid_namespace", "share_host_network", "show_tests"),
)
_SOLUTION_SECONDS = 3 * 3600
"""Where the task states no agent timeout."""


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    oracle_reward: float | None
    idle_reward: float | None
    detail: str | None = None


async def screen(
    job: Job, runtimes: Mapping[str, Runtime], tasks: Sequence[Task], note: Callable[[str], None]
) -> dict[TaskKey, Finding]:
    """On the job's own nodes, images and network, and with none of its limits on a policy."""
    if not job.environment.params.verify:
        raise JobError("Tasks cannot be tried without the grading that `verify` turns off.")
    limits = dict.fromkeys(("exec_timeout", "trajectory_timeout"), _SOLUTION_SECONDS)
    params = EnvParams.model_validate(limits | {"max_steps": 1000, "continue_until_timeout": False})
    params = params.model_copy(update={key: getattr(job.environment.params, key) for key in _KEPT})
    play = partial(_play, job, runtimes, note)
    results = await play(params, tasks, _POLICIES)
    findings = {task.key: _judge(task, *results[2 * n : 2 * n + 2]) for n, task in enumerate(tasks)}
    hidden = [task for task in tasks if findings[task.key].verdict == "oracle_fails" and _hides_tests(job, task)]
    if hidden:
        note(f"Trying the oracle again on {len(hidden)} tasks, with the tests shown to its processes.")
        results = await play(params.model_copy(update={"show_tests": ["*"]}), hidden, _POLICIES[:1])
        for task, oracle in zip(hidden, results, strict=True):
            if (oracle.reward or 0) >= 1:
                detail = f"It passes if its processes can read /tests. Add {task.key.name} to `show_tests`."
                findings[task.key] = replace(findings[task.key], detail=detail)
    return findings


def _hides_tests(job: Job, task: Task) -> bool:
    params = job.environment.params_for(*task.names)
    return is_own(params) and not params.shows_tests_of(*task.names) and len(task.verifiers) < len(task.steps)


async def _play(
    job: Job,
    runtimes: Mapping[str, Runtime],
    note: Callable[[str], None],
    params: EnvParams,
    tasks: Sequence[Task],
    policies: Sequence[PolicyConfig],
) -> list[Rollout]:
    """One rollout of each policy, task by task."""
    requests: list[Request] = []
    for task in tasks:
        for policy in policies:
            spec = RolloutSpec(digest("screen", task.key, policy.type), task.key, policy.policy_id, len(requests))
            requests.append(Request(spec, partial(Work, spec=spec, policy=policy, store=None, start=None, prefix=())))
    batch = Batch(requests, *policies, note=note)
    driver = Driver(batch, runtimes, job.environment.model_copy(update={"params": params}), tasks)
    await driver.run(job.cluster, job.snapshots.cache_bytes)
    return [batch.results[number] for number in range(len(requests))]


def _judge(task: Task, oracle: Rollout, idle: Rollout) -> Finding:
    found = partial(Finding, oracle_reward=oracle.reward, idle_reward=idle.reward)
    if (idle.reward or 0) >= 1:
        return found("passes_without_work")
    if not all((task_step.solution / "solve.sh").is_file() for task_step in task.steps):
        return (
            found("no_oracle")
            if idle.error in (None, VerifierError.code)
            else found("untried", detail=idle.error_message)
        )
    for rollout in (oracle, idle):
        if rollout.error not in (None, VerifierError.code):  # That says nothing of the task's tests.
            return found("untried", detail=rollout.error_message)
    if (oracle.reward or 0) < 1:
        return found(
            "oracle_fails", detail=oracle.error_message or (oracle.verifier_output or "").strip()[-300:] or None
        )
    return found("sound")
