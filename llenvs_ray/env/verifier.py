"""Runs Harbor's own `Verifier` in a container. A verifier that gives no reward raises `VerifierError`."""

import asyncio
import logging
import math
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from harbor.models.task.task import Task as HarborTask
from harbor.utils.env import is_sensitive_env_key, resolve_env_vars
from harbor.verifier.verifier import RewardFileNotFoundError, Verifier

from llenvs_ray.core.errors import ContainerDestroyedError, LlenvsError, RuntimeCallError, VerifierError
from llenvs_ray.core.hooks import load_hook
from llenvs_ray.env.bridge import Bridge
from llenvs_ray.env.views import View, verifier_view
from llenvs_ray.runtimes.harbor.runtime import HarborContainer
from llenvs_ray.runtimes.isolation.settings import LOGS
from llenvs_ray.sandbox.channel import ChannelClosedError
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.steps import TaskStep
from llenvs_ray.tasks.variables import redacted

MAX_OUTPUT_BYTES = 20_000
"""Of the verifier's output, this much of the end is stored."""


async def verify(sandbox: Sandbox, task: HarborTask, task_step: TaskStep) -> tuple[dict[str, float], str]:
    """The rewards and the output. `sandbox` is the task's own, or that of its separate verifier."""
    tail = None
    try:
        try:
            async with verifier_view(sandbox) as view:
                rewards, problem = await _verify(sandbox, view, task, task_step)
                tail = await view.read(f"{LOGS}/test-stdout.txt", -MAX_OUTPUT_BYTES)
        except OSError as error:
            await _notice_an_ending(sandbox)
            rewards, problem = {}, f"its files cannot be kept in place: {str(error).rstrip('.')}"
        except RuntimeCallError:
            await _notice_an_ending(sandbox)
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


async def _notice_an_ending(sandbox: Sandbox) -> None:
    """Raises `ChannelClosedError` if the whole container has ended, which shows a moment after its verifier's end."""
    for _ in range(10):
        if sandbox.channel.closed:
            raise ChannelClosedError("The channel into the container closed.")
        await asyncio.sleep(0.05)


async def _verify(
    sandbox: Sandbox, view: View, task: HarborTask, task_step: TaskStep
) -> tuple[dict[str, float], str | None]:
    """The rewards, or why there are none."""
    with ExitStack() as held:
        factory, timeout = sandbox.prepared.params.verify_factory, task_step.verifier.timeout_sec
        environment: Any = (bridge := Bridge(sandbox.prepared, view, task_step.verifier, held))
        if factory and isinstance(sandbox.container, HarborContainer):
            environment = sandbox.container.environment
            environment.default_user = task_step.verifier.user
        holds_tests = sandbox.prepared.task.holds_tests
        make = load_hook(factory, "verify_factory") if factory else partial(_harbor_verifier, task_step, holds_tests)
        try:
            # The bridge bounds each command, and the user's verifier may do anything.
            async with asyncio.timeout(timeout if factory else None):
                result = await make(task, environment).verify()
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
            problem = detail.replace(str(bridge.trial_paths.verifier_dir), LOGS)
    if bridge.was_killed:
        await _notice_an_ending(sandbox)
    return {}, problem


def _harbor_verifier(task_step: TaskStep, holds_tests: bool, task: HarborTask, environment: Any) -> Verifier:
    return Verifier(
        task,
        environment.trial_paths,
        environment,
        logger=logging.getLogger(__name__),
        skip_tests_upload=holds_tests,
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
