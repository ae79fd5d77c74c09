"""Runs Harbor's own `Verifier` in a container. A verifier that gives no reward raises `VerifierError`."""

import asyncio
import logging
import math
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from harbor.models.task.task import Task as HarborTask
from harbor.models.trial.paths import TrialPaths
from harbor.utils.env import is_sensitive_env_key, resolve_env_vars
from harbor.verifier.verifier import RewardFileNotFoundError, Verifier

from llenvs_ray.core.errors import ContainerDestroyedError, LlenvsError, RuntimeCallError, VerifierError
from llenvs_ray.core.hooks import load_hook
from llenvs_ray.env.harbor.environment import SandboxEnvironment
from llenvs_ray.env.harbor.verifier_access import VerifierAccess
from llenvs_ray.env.harbor.verifier_view import VerifierView, verifier_view
from llenvs_ray.runtimes.harbor.runtime import HarborContainer
from llenvs_ray.runtimes.isolation.settings import LOGS
from llenvs_ray.sandbox.channel import ChannelClosedError
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.steps import TaskStep
from llenvs_ray.tasks.variables import redacted

MAX_OUTPUT_BYTES = 20_000
"""How much of the end of the verifier's output is stored."""


async def verify(sandbox: Sandbox, task: HarborTask, task_step: TaskStep) -> tuple[dict[str, float], str]:
    """Return the rewards and the verifier's output. `sandbox` is the task's container or its verifier container."""
    tail = None
    try:
        try:
            async with verifier_view(sandbox) as view:
                rewards, problem = await _run_verifier(sandbox, view, task, task_step)
                tail = await view.read(f"{LOGS}/test-stdout.txt", -MAX_OUTPUT_BYTES)
        except OSError as error:
            await _raise_if_container_exited(sandbox)
            rewards, problem = {}, f"its files cannot be kept in place: {str(error).rstrip('.')}"
        except RuntimeCallError:
            await _raise_if_container_exited(sandbox)
            raise
    except ContainerDestroyedError as error:
        raise VerifierError(f"The container of {task.name} broke while it was graded: {error}.") from error
    except ChannelClosedError as error:
        try:
            await sandbox.reconnect()  # Raises if the container was taken away, which earns a retry.
        except ContainerDestroyedError:
            raise VerifierError(f"The container of {task.name} exited while it was graded.") from error
        raise VerifierError(f"The verifier of {task.name} was killed.") from error
    output = redacted((tail or b"").decode(errors="replace"), _secret_values(task_step.verifier.env))
    if problem:
        raise VerifierError(f"The verifier of {task.name} gave no reward: {problem}.", output)
    return rewards, output


async def _raise_if_container_exited(sandbox: Sandbox) -> None:
    """Raise `ChannelClosedError` if the container has exited. Its channel closes a moment after the verifier dies."""
    for _ in range(10):
        if sandbox.channel.closed:
            raise ChannelClosedError("The channel into the container closed.")
        await asyncio.sleep(0.05)


async def _run_verifier(
    sandbox: Sandbox, view: VerifierView, task: HarborTask, task_step: TaskStep
) -> tuple[dict[str, float], str | None]:
    """Return the rewards and None, or else the reason why there is no valid reward."""
    with ExitStack() as cleanup:
        factory, timeout = sandbox.prepared.params.verify_factory, task_step.verifier.timeout_sec
        access = VerifierAccess(sandbox.prepared, view, task_step.verifier)
        own_environment = SandboxEnvironment.for_sandbox(sandbox, access, partial(_temporary_trial_paths, cleanup))
        environment: Any = own_environment
        if factory and isinstance(sandbox.container, HarborContainer):
            environment = sandbox.container.environment
            environment.default_user = task_step.verifier.user
        skip_upload = sandbox.prepared.task.has_bundled_tests
        create = load_hook(factory, "verify_factory") if factory else partial(_harbor_verifier, task_step, skip_upload)
        try:
            # `VerifierAccess` limits each command, but a user's verifier can also spend time between commands.
            async with asyncio.timeout(timeout if factory else None):
                result = await create(task, environment).verify()
            rewards = {str(name): float(value) for name, value in (result.rewards or {}).items()}
            return rewards, None if all(map(math.isfinite, rewards.values())) else f"{rewards} is not finite"
        except TimeoutError:
            return {}, f"it ran out of time; the task's [verifier] timeout_sec is {timeout:g}"
        except RewardFileNotFoundError:
            problem = f"it wrote neither reward.txt nor reward.json in {LOGS}"
        except Exception as error:  # Harbor's verifier has no common base for its errors, and wraps ours in them.
            if isinstance(cause := error.__cause__ or error, LlenvsError):
                raise cause from None
            detail = str(error).rstrip(".") + (f" ({str(cause)[:300]})" if cause is not error else "")
            problem = detail.replace(str(own_environment.trial_paths.verifier_dir), LOGS)
    if access.was_killed:
        await _raise_if_container_exited(sandbox)
    return {}, problem


def _temporary_trial_paths(cleanup: ExitStack) -> TrialPaths:
    paths = TrialPaths(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="llenvs-ray.grade."))))
    paths.verifier_dir.mkdir()
    return paths


def _harbor_verifier(task_step: TaskStep, skip_upload: bool, task: HarborTask, environment: Any) -> Verifier:
    return Verifier(
        task,
        environment.trial_paths,
        environment,
        logger=logging.getLogger(__name__),
        skip_tests_upload=skip_upload,
        verifier_env=task_step.verifier.env,
        step_name=task_step.name,
    )


def _secret_values(declared: dict[str, str]) -> list[str]:
    values: list[str] = []
    for name, template in declared.items():
        if is_sensitive_env_key(name) or is_sensitive_env_key(template):
            with suppress(ValueError):
                values += resolve_env_vars({name: template}).values()
    return values
