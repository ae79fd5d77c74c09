"""Controls: whether a task's verifier gives a reward where no policy has acted.

An untouched container is graded first, and failing that one in which the task's own solution has run. Each answer is
kept for as long as the process lives.
"""

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress

from harbor.utils.env import resolve_env_vars

from llenvs_ray.core.errors import ContainerDestroyedError, RolloutError, StartError
from llenvs_ray.env.grading import grade_part
from llenvs_ray.env.outcome import is_usable
from llenvs_ray.env.transfer import upload
from llenvs_ray.node.disk import await_room
from llenvs_ray.node.watch import Watch
from llenvs_ray.shell.preparation import prepare_part
from llenvs_ray.shell.sandbox import Sandbox
from llenvs_ray.shell.stage import Stage
from llenvs_ray.tasks.parts import Part

_TRIES = 3
_SOLUTION_SECONDS, _ROOM_SECONDS = 900, 30
_answers: dict[Hashable, bool] = {}
_locks: dict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)


async def control_is_graded(stage: Stage, number: int) -> bool:
    """Whether a control of that part gets a reward. Where the machinery keeps failing, False is given and not kept."""
    key = stage.runtime.scratch, stage.task.key, stage.image.id, stage.reward_key, repr(stage.params), number
    async with _locks[key]:
        for _ in range(0 if key in _answers else _TRIES):
            with suppress(RolloutError):
                _answers[key] = await _is_graded(stage, number, solved=False) or (
                    _has_solution(stage.task.parts[number]) and await _is_graded(stage, number, solved=True)
                )
                break
    return _answers.get(key, False)


async def _is_graded(stage: Stage, number: int, *, solved: bool) -> bool:
    with suppress(TimeoutError):  # A container that waits for this control may be what fills the disk.
        await asyncio.wait_for(await_room(stage.runtime), _ROOM_SECONDS)
    watch = Watch(stage.runtime, stage.task)
    with watch.covering():
        sandbox = await Sandbox.start(stage)
        try:
            for index, part in enumerate(stage.task.parts[: number + 1]):
                if index:
                    await prepare_part(sandbox.stage, sandbox.channel, part)
                if solved and _has_solution(part):
                    await _solve(sandbox, part)
            rewards = (await grade_part(sandbox, number, tests=True, goes_on=False, keep_in=None)).rewards
        except (StartError, ContainerDestroyedError, OSError):  # A later part's set-up can need the earlier one's work.
            rewards = None
        finally:
            await sandbox.close()
        if not is_usable(stage, rewards):
            await watch.check()
    return is_usable(stage, rewards)


def _has_solution(part: Part) -> bool:
    return (part.solution / "solve.sh").is_file()


async def _solve(sandbox: Sandbox, part: Part) -> None:
    """Run the solution as Harbor's oracle does, whatever its exit code."""
    seat, env = sandbox.stage.seat(part.agent_user), {}
    with suppress(ValueError):  # It names a variable that this machine does not have.
        env = resolve_env_vars(sandbox.stage.task.harbor.config.solution.env)
    await upload(sandbox.channel, part.solution, "/solution")
    await sandbox.channel.execute(["chmod", "-R", "a+rx", "/solution"], timeout=_SOLUTION_SECONDS)
    await sandbox.channel.execute(
        ["bash", "-c", "/solution/solve.sh"],
        timeout=part.agent_timeout or _SOLUTION_SECONDS,
        user=seat.user,
        cwd=seat.cwd,
        env=seat.env | env,
    )
