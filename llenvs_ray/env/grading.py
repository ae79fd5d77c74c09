"""Grades one task step: in the policy's container, on a hidden copy of it, or in a separate verifier container."""

import asyncio
import tempfile
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from pathlib import Path

from harbor.models.task.task import Task as HarborTask

from llenvs_ray.core import blame
from llenvs_ray.core.concurrency import start_eagerly
from llenvs_ray.core.errors import (
    ContainerDestroyedError,
    ContainerLostError,
    ContainerUnreachableError,
    MachineError,
    RolloutError,
    VerifierError,
)
from llenvs_ray.core.records import Grade, GradedOn, reward_under
from llenvs_ray.env import artifacts
from llenvs_ray.env.hidden_grading import hidden_from_policy
from llenvs_ray.env.verifier import verify
from llenvs_ray.runtimes import procfs
from llenvs_ray.sandbox.channel import ChannelClosedError
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.steps import TaskStep


async def grade_task_step(
    sandbox: Sandbox, number: int, *, run_tests: bool, episode_continues: bool, artifacts_folder: Path | None
) -> Grade:
    """Store the task step's artifacts and run its tests. Unless the episode continues, this uses up the container."""
    out_of_memory = False
    try:
        out_of_memory = await sandbox.is_low_on_memory()
        try:
            with sandbox.watch.covering():
                grade = await _grade(sandbox, number, run_tests, episode_continues, artifacts_folder)
        except ChannelClosedError:
            await sandbox.reconnect()
            name = sandbox.prepared.task.key.name
            grade = Grade(error=f"The engine's process in the container of {name} was killed in a grading.")
    except ContainerDestroyedError as error:  # A process that the policy left running can do that.
        return Grade().forfeited("container_destroyed", f"The container is destroyed: {error}.")
    except (RolloutError, MachineError, OSError) as error:
        out_of_memory &= isinstance(error, ContainerUnreachableError)
        if not (forfeit := await _forfeit_if_starved(sandbox, Grade(error=str(error)), out_of_memory)):
            raise
        return forfeit
    out_of_memory &= grade.graded_on != "separate"
    return (await _forfeit_if_starved(sandbox, grade, out_of_memory) or grade) if grade.failed else grade


async def _forfeit_if_starved(sandbox: Sandbox, failed: Grade, out_of_memory: bool) -> Grade | None:
    """Lay a failed grading on the policy if the policy left the verifier no memory or no disk."""
    lacking = "memory" if out_of_memory else "disk" if await sandbox.watch.keeps_disk_full() else None
    if blame.for_missing_reward(starved=bool(lacking)) != "policy":
        return None
    return failed.forfeited("container_destroyed", f"The policy left the verifier no {lacking}. {failed.error}")


async def _grade(
    sandbox: Sandbox, number: int, run_tests: bool, episode_continues: bool, artifacts_folder: Path | None
) -> Grade:
    await _raise_if_service_lost(sandbox)
    prepared = sandbox.prepared
    task_step = prepared.task.steps[number]
    separate = prepared.verifiers.get(number) if run_tests else None
    needs_artifacts, collected = bool(separate or artifacts_folder), []
    runs_in_container = (run_tests and not separate) or (needs_artifacts and task_step.verifier.collect)
    place: AbstractAsyncContextManager[tuple[Sandbox, GradedOn | None]] = (
        hidden_from_policy(sandbox) if episode_continues and runs_in_container else nullcontext((sandbox, None))
    )
    graded_on: GradedOn | None = None
    rewards = output = None
    with tempfile.TemporaryDirectory(dir=prepared.runtime.scratch) if needs_artifacts else nullcontext("") as folder:
        try:
            async with place as (graded, graded_on):
                if needs_artifacts:
                    collected = await artifacts.collect(graded, task_step, Path(folder))
                if artifacts_folder:
                    await asyncio.to_thread(artifacts.keep, collected, artifacts_folder / (task_step.name or ""))
                if not run_tests:
                    return Grade()
                if not separate:
                    rewards, output = await _verify_unless_stopped(graded, prepared.task.harbor, task_step)
                    await _raise_if_service_lost(graded)
            if separate:
                graded_on = "frozen" if graded_on == "frozen" else "separate"
                if not episode_continues:
                    await sandbox.close()
                rewards, output = await _verify_separately(separate, prepared, task_step, collected)
        except VerifierError as error:
            return Grade(graded_on=graded_on, error=str(error), output=error.output)
    return Grade(reward_under(prepared.reward_key, rewards or {}), rewards, graded_on, output=output)


async def _raise_if_service_lost(sandbox: Sandbox) -> None:
    """The channel shows the end of the main container, but not that of a sidecar which was killed from outside."""
    if sandbox.prepared.sidecars and await sandbox.container.status() == "lost":
        raise ContainerLostError("A service was stopped or removed from outside.")


async def _verify_unless_stopped(
    sandbox: Sandbox, task: HarborTask, task_step: TaskStep
) -> tuple[dict[str, float], str]:
    """Run the verifier, without waiting for its timeout if the policy has every process stopped meanwhile."""
    if not sandbox.container.host_handle:  # Its processes cannot be seen from here.
        return await verify(sandbox, task, task_step)
    verifying = start_eagerly(verify(sandbox, task, task_step))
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
        await sandbox.reconnect()  # This raises if the container was stopped from outside, which earns a retry.
    raise VerifierError(f"The processes in the container of {task.name} were stopped while it was graded.")


async def _verify_separately(
    verifier: PreparedTask, prepared: PreparedTask, task_step: TaskStep, collected: list[artifacts.Artifact]
) -> tuple[dict[str, float], str]:
    """Start the verifier's own container, copy the policy's artifacts into it, and run the tests there."""
    sandbox = await Sandbox.start(verifier)
    try:
        try:
            await artifacts.hand_over(collected, sandbox)
        except (OSError, ContainerDestroyedError) as error:
            raise VerifierError(f"The verifier of {prepared.task.key.name} lacks an artifact: {error}.") from error
        return await _verify_unless_stopped(sandbox, prepared.task.harbor, task_step)
    finally:
        await sandbox.close()
