"""What is done to a container before a policy acts: once when it is fresh, and before each part of its task."""

from harbor.environments.definition import should_upload_environment_dir
from harbor.models.task.config import HealthcheckConfig

from llenvs_ray.core.errors import StartError, TaskError
from llenvs_ray.core.files import script_text
from llenvs_ray.runtimes.health import await_health
from llenvs_ray.shell.additions import TMUX_INSTALL_SECONDS
from llenvs_ray.shell.base import Seat
from llenvs_ray.shell.channel import Channel
from llenvs_ray.shell.stage import Stage
from llenvs_ray.tasks.images import Healthcheck
from llenvs_ray.tasks.parts import Part


async def prepare_container(stage: Stage, channel: Channel) -> None:
    await _set_up(stage, channel)
    for check in (stage.image.healthcheck, _stated(stage.task.harbor.config.environment.healthcheck)):
        await _await_health(f"Task {stage.task.key.name}", check, channel, stage.seat(None))
    if stage.task.parts:
        await prepare_part(stage, channel, stage.task.parts[0])
    if stage.grades_early:
        await channel.call("script", script_text(__package__, "freeze.sh"), "note_services")


async def prepare_part(stage: Stage, channel: Channel, part: Part) -> None:
    """Raises `StartError`."""
    seat, who = stage.seat(part.agent_user), f"Step {part.name} of task {stage.task.key.name}"
    if part.workdir and part.workdir.is_dir():
        status, problem = await channel.upload(part.workdir, seat.cwd)
        if status:
            raise StartError(f"{who} cannot be given its files: {problem.decode(errors='replace').strip()}.")
        if (part.workdir / "setup.sh").is_file():
            script, timeout = f"{seat.cwd.rstrip('/')}/setup.sh", stage.task.image.timeout
            ending, output = await _run(channel, seat, ("bash", script), timeout)
            if ending != 0:
                how = f"took over {timeout:g} s" if ending is None else f"exited with status {ending}"
                raise StartError(f"{who} cannot be set up: its setup.sh {how}. {output}")
    await _await_health(who, _stated(part.healthcheck), channel, seat)


async def _set_up(stage: Stage, channel: Channel) -> None:
    task, seat = stage.task.harbor, stage.seat(stage.task.agent_user)
    users = (task.config.verifier.user, *(part.agent_user for part in stage.task.parts))
    others = [str(user) for user in users if user is not None]
    status, problem = await channel.call("script", script_text(__package__, "setup.sh"), seat.user, seat.cwd, *others)
    folder, image = task.paths.environment_dir, task.config.environment.docker_image
    if not status and not stage.task.holds_tests and should_upload_environment_dir(folder, docker_image=image):
        status, problem = await channel.upload(folder, seat.cwd)
    if status:
        raise TaskError(f"Task {task.name} cannot be set up: {problem.decode(errors='replace').strip()}.")
    if stage.params.wants_tmux and not stage.runtime.builds_images:
        script = script_text(__package__, "install_tmux.sh")
        ending, output = await channel.execute(["sh", "-c", script], timeout=TMUX_INSTALL_SECONDS)
        if ending != 0:
            raise StartError(f"Cannot install tmux for {task.name}: {output.text(500)}")
        await channel.call("write", "started", "")  # The installation's logs are no part of a fingerprint.


def _stated(check: HealthcheckConfig | None) -> Healthcheck | None:
    if check is None:
        return None
    times = (check.interval_sec, check.timeout_sec, check.start_period_sec)
    return Healthcheck(("bash", "-c", check.command), *times, check.retries)


async def _await_health(who: str, check: Healthcheck | None, channel: Channel, seat: Seat) -> None:
    await await_health(who, check, lambda check: _run(channel, seat, check.argv, check.timeout))


async def _run(channel: Channel, seat: Seat, argv: tuple[str, ...], timeout: float) -> tuple[int | None, str]:
    status, output = await channel.execute(argv, timeout=timeout, user=seat.user, cwd=seat.cwd, env=seat.env)
    return status, output.text(500)
