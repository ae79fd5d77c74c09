"""Setting a container up before the policy acts: once after it starts, and again before each task step."""

from harbor.environments.definition import should_upload_environment_dir
from harbor.models.task.config import HealthcheckConfig

from llenvs_ray.core.errors import StartError, TaskError
from llenvs_ray.core.files import script_text
from llenvs_ray.runtimes.health import await_health
from llenvs_ray.sandbox.additions import TMUX_INSTALL_SECONDS
from llenvs_ray.sandbox.channel import Channel
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.sandbox.shell import ExecContext
from llenvs_ray.tasks.images import Healthcheck
from llenvs_ray.tasks.steps import TaskStep


async def prepare_container(prepared: PreparedTask, channel: Channel) -> None:
    await _set_up(prepared, channel)
    for check in (prepared.image.healthcheck, _to_healthcheck(prepared.task.harbor.config.environment.healthcheck)):
        await _await_health(f"Task {prepared.task.key.name}", check, channel, prepared.exec_context(None))
    if prepared.task.steps:
        await prepare_task_step(prepared, channel, prepared.task.steps[0])
    if prepared.grades_mid_episode:
        await channel.call("script", script_text(__package__, "freeze.sh"), "note_services")


async def prepare_task_step(prepared: PreparedTask, channel: Channel, task_step: TaskStep) -> None:
    """Upload the step's files, run its `setup.sh`, and wait for its health check. Raises `StartError` on failure."""
    exec_context = prepared.exec_context(task_step.agent_user)
    subject = f"Step {task_step.name} of task {prepared.task.key.name}"
    if task_step.workdir and task_step.workdir.is_dir():
        status, problem = await channel.upload(task_step.workdir, exec_context.cwd)
        if status:
            raise StartError(f"{subject} cannot be given its files: {problem.decode(errors='replace').strip()}.")
        if (task_step.workdir / "setup.sh").is_file():
            script, timeout = f"{exec_context.cwd.rstrip('/')}/setup.sh", prepared.task.image.timeout
            exit_code, output = await _run(channel, exec_context, ("bash", script), timeout)
            if exit_code != 0:
                how = f"took over {timeout:g} s" if exit_code is None else f"exited with status {exit_code}"
                raise StartError(f"{subject} cannot be set up: its setup.sh {how}. {output}")
    await _await_health(subject, _to_healthcheck(task_step.healthcheck), channel, exec_context)


async def _set_up(prepared: PreparedTask, channel: Channel) -> None:
    """Create the log folders and the working directory, and add the files and tmux that the image does not hold."""
    task, exec_context = prepared.task.harbor, prepared.exec_context(prepared.task.agent_user)
    users = (task.config.verifier.user, *(task_step.agent_user for task_step in prepared.task.steps))
    other_users = [str(user) for user in users if user is not None]
    status, problem = await channel.call(
        "script", script_text(__package__, "setup.sh"), exec_context.user, exec_context.cwd, *other_users
    )
    folder, image = task.paths.environment_dir, task.config.environment.docker_image
    if not status and not prepared.task.has_bundled_tests and should_upload_environment_dir(folder, docker_image=image):
        status, problem = await channel.upload(folder, exec_context.cwd)
    if status:
        raise TaskError(f"Task {task.name} cannot be set up: {problem.decode(errors='replace').strip()}.")
    if prepared.params.wants_tmux and not prepared.runtime.builds_images:
        script = script_text(__package__, "install_tmux.sh")
        exit_code, output = await channel.execute(["sh", "-c", script], timeout=TMUX_INSTALL_SECONDS)
        if exit_code != 0:
            raise StartError(f"Cannot install tmux for {task.name}: {output.text(500)}")
        # Fingerprints only cover files that are newer than this marker, so the installation's logs stay out of them.
        await channel.call("write", "started", "")


def _to_healthcheck(check: HealthcheckConfig | None) -> Healthcheck | None:
    if check is None:
        return None
    times = (check.interval_sec, check.timeout_sec, check.start_period_sec)
    return Healthcheck(("bash", "-c", check.command), *times, check.retries)


async def _await_health(subject: str, check: Healthcheck | None, channel: Channel, exec_context: ExecContext) -> None:
    await await_health(subject, check, lambda check: _run(channel, exec_context, check.argv, check.timeout))


async def _run(
    channel: Channel, exec_context: ExecContext, argv: tuple[str, ...], timeout: float
) -> tuple[int | None, str]:
    status, output = await channel.execute(
        argv, timeout=timeout, user=exec_context.user, cwd=exec_context.cwd, env=exec_context.env
    )
    return status, output.text(500)
