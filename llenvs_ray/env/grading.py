"""Grading one part of a task: in its container, out of the policy's sight, or in a separate verifier's."""

import asyncio
import tempfile
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harbor.models.task.task import Task as HarborTask

from llenvs_ray.core import blame
from llenvs_ray.core.errors import (
    ContainerDestroyedError,
    ContainerUnreachableError,
    MachineError,
    RolloutError,
    VerifierError,
)
from llenvs_ray.core.records import GradedOn
from llenvs_ray.env import artifacts
from llenvs_ray.env.hidden_grading import out_of_sight
from llenvs_ray.env.verifier import verify
from llenvs_ray.runtimes import procfs
from llenvs_ray.sandbox.channel import ChannelClosedError
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.steps import TaskStep


@dataclass(frozen=True)
class Verdict:
    """What came of grading one part of a task."""

    rewards: dict[str, float] | None = None
    output: str | None = None
    graded_on: GradedOn | None = None
    error: VerifierError | None = None
    """Why there is no reward, as long as that is not laid on the policy."""
    forfeit: Literal["container_destroyed", "grading_broken"] | None = None
    """The policy left nothing that can be graded, so the part counts as 0."""
    cause: str | None = None
    """For a forfeit, why there is no reward."""

    def forfeited(self, ending: Literal["container_destroyed", "grading_broken"], cause: str) -> "Verdict":
        return Verdict(None, f"{self.output or ''}[{cause}]", self.graded_on, None, ending, cause)


async def grade_task_step(
    sandbox: Sandbox, number: int, *, tests: bool, goes_on: bool, keep_in: Path | None
) -> Verdict:
    """Store the part's artifacts in `keep_in`, and run its `tests`. Unless it `goes_on`, the container is used up."""
    has_no_memory = False
    try:
        has_no_memory = await sandbox.is_full()
        try:
            with sandbox.watch.covering():
                verdict = await _grade(sandbox, number, tests, goes_on, keep_in)
        except ChannelClosedError:
            await sandbox.reconnect()
            message = (
                f"The engine's process in the container of {sandbox.prepared.task.key.name} was killed in a grading."
            )
            verdict = Verdict(error=VerifierError(message))
    except ContainerDestroyedError as error:  # By something that the policy left running.
        return Verdict().forfeited("container_destroyed", f"The container is destroyed: {error}.")
    except (RolloutError, MachineError, OSError) as error:
        has_no_memory &= isinstance(error, ContainerUnreachableError)
        if not (lost := await _starved(sandbox, Verdict(), error, has_no_memory)):
            raise
        return lost
    has_no_memory &= verdict.graded_on != "separate"
    return (verdict.error and await _starved(sandbox, verdict, verdict.error, has_no_memory)) or verdict


async def _starved(sandbox: Sandbox, verdict: Verdict, error: Exception, has_no_memory: bool) -> Verdict | None:
    """The forfeit of a policy that left the verifier no memory or no disk."""
    lack = "memory" if has_no_memory else "disk" if await sandbox.watch.keeps_disk_full() else None
    if blame.for_missing_reward(starved=bool(lack)) != "policy":
        return None
    return verdict.forfeited("container_destroyed", f"The policy left the verifier no {lack}. {error}")


async def _grade(sandbox: Sandbox, number: int, tests: bool, goes_on: bool, keep_in: Path | None) -> Verdict:
    task, task_step = sandbox.prepared.task.harbor, sandbox.prepared.task.steps[number]
    verifier = sandbox.prepared.verifiers.get(number) if tests else None
    collects, found = bool(verifier or keep_in), []
    intrudes = (tests and not verifier) or (collects and task_step.verifier.collect)
    place: AbstractAsyncContextManager[tuple[Sandbox, GradedOn | None]] = (
        out_of_sight(sandbox) if goes_on and intrudes else nullcontext((sandbox, None))
    )
    graded_on: GradedOn | None = None
    with tempfile.TemporaryDirectory(dir=sandbox.prepared.runtime.scratch) if collects else nullcontext("") as folder:
        try:
            async with place as (graded, graded_on):
                if collects:
                    found = await artifacts.collect(graded, task_step, Path(folder))
                if keep_in:
                    await asyncio.to_thread(artifacts.keep, found, keep_in / (task_step.name or ""))
                if not verifier:
                    return (
                        Verdict(*await _verify_unless_stopped(graded, task, task_step), graded_on)
                        if tests
                        else Verdict()
                    )
            graded_on = "frozen" if graded_on == "frozen" else "separate"
            if not goes_on:
                await sandbox.close()
            return Verdict(*await _verify_separately(verifier, sandbox.prepared, number, found), graded_on)
        except VerifierError as error:
            return Verdict(output=error.output, graded_on=graded_on, error=error)


async def _verify_unless_stopped(
    sandbox: Sandbox, task: HarborTask, task_step: TaskStep
) -> tuple[dict[str, float], str]:
    """Where the policy has every process stopped during the tests, their timeout is not waited out."""
    verifying = asyncio.ensure_future(verify(sandbox, task, task_step))
    watcher = procfs.StopWatcher(sandbox.container.host_handle)
    try:
        while not (await asyncio.wait([verifying], timeout=1))[0]:
            if await watcher.stays_stopped():
                break
        else:
            return verifying.result()
    finally:
        if verifying.cancel():
            await asyncio.gather(verifying, return_exceptions=True)
    with suppress(ContainerDestroyedError):
        await sandbox.reconnect()  # Raises if the container was stopped from outside, which earns a retry.
    raise VerifierError(f"The processes in the container of {task.name} were stopped while it was graded.")


async def _verify_separately(
    verifier: PreparedTask, prepared: PreparedTask, number: int, found: list[artifacts.Artifact]
) -> tuple[dict[str, float], str]:
    sandbox = await Sandbox.start(verifier)
    try:
        try:
            await artifacts.hand_over(found, sandbox)
        except (OSError, ContainerDestroyedError) as error:
            raise VerifierError(f"The verifier of {prepared.task.key.name} lacks an artifact: {error}.") from error
        return await _verify_unless_stopped(sandbox, prepared.task.harbor, prepared.task.steps[number])
    finally:
        await sandbox.close()
