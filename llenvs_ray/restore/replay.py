"""Plays recorded turns again in a container, and checks the result against the record."""

import asyncio
import math
from collections.abc import Sequence

from llenvs_ray.core.errors import ContainerDestroyedError, RestoreError, StartError
from llenvs_ray.core.records import Turn, task_step_at
from llenvs_ray.core.states import Fingerprint
from llenvs_ray.restore.comparison import Faithfulness, compare_fingerprints, step_difference
from llenvs_ray.restore.fingerprint import WALKED, digest_files, digest_from_inside, fingerprint
from llenvs_ray.restore.probe import probe
from llenvs_ray.sandbox.actions.modes import action_mode
from llenvs_ray.sandbox.channel import ChannelClosedError
from llenvs_ray.sandbox.preparation import prepare_task_step
from llenvs_ray.sandbox.sandbox import Sandbox

_SETTLING = (0.1, 0.3, 0.6)
"""Pauses in which a replayed process can catch up with the original, which ran on while the policy thought."""

_PROMPT_SECONDS = 0.5


async def replay_step(sandbox: Sandbox, turns: Sequence[Turn], step: int) -> str | None:
    """Play one of the turns again, and describe how its exit code or output differs from the record, if it does."""
    turn = turns[step]
    if turn.action_type == "agent":
        raise RestoreError(f"Step {step} is a whole run of an agent of Harbor's, which cannot be replayed.")
    if turn.action_type == "keystrokes":  # Keys that overtake the prompt would give another screen.
        await asyncio.sleep(min(turn.wait_seconds, _PROMPT_SECONDS))
    try:
        again = turn if turn.invalid_action or turn.late else (await action_mode(sandbox).play(turn, math.inf))[0]
        if turn.sequel == "next_task_step":
            task_step = sandbox.prepared.task.steps[task_step_at(turns[: step + 1])[0]]
            await prepare_task_step(sandbox.prepared, sandbox.channel, task_step)
    except StartError as error:
        raise RestoreError(f"The replay failed after step {step}. {error}") from error
    except ContainerDestroyedError as error:
        raise RestoreError(f"The replay of step {step} destroyed the container: {error}.") from error
    return step_difference(step, turn, again)


async def compare_with_record(sandbox: Sandbox, recorded: Fingerprint | None) -> Faithfulness:
    """Compare the container with a fingerprint. A difference only counts once running processes had time to settle."""
    if recorded is None:
        return None, "not compared: nothing was recorded of the state"
    for pause in (*_SETTLING, None):
        try:
            probed = await probe(sandbox)
            is_walked = (recorded.files or "").startswith(WALKED)
            files = await (digest_from_inside(sandbox) if is_walked else digest_files(sandbox, probed, listing=True))
            replayed = await fingerprint(sandbox, probed, files, with_tmpfs=recorded.tmpfs is not None)
        except ChannelClosedError as error:
            return None, str(error)
        verdict = compare_fingerprints(recorded, replayed, files.listing if files else None)
        if verdict[0] is not False or probed.idle or pause is None:
            break
        await asyncio.sleep(pause)
    return verdict
