"""Finds out whether a list of commands gives the same state every time that it is played."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import Field

from llenvs_ray.api.blocking import wait
from llenvs_ray.api.environment import HarborEnvironment
from llenvs_ray.core.errors import ContainerDestroyedError, JobError, RestoreError
from llenvs_ray.core.jobfile import validated
from llenvs_ray.core.records import Turn
from llenvs_ray.core.sections import PositiveInt, Section
from llenvs_ray.env.episode import Episode
from llenvs_ray.sandbox.actions.modes import action_mode
from llenvs_ray.sandbox.output import MAX_CHARS

DEFAULT_PROBES = (
    "find /app /home /etc -type f 2>/dev/null | sort | md5sum",
    "dpkg -l 2>/dev/null | awk '{print $2, $3}' | md5sum",
)


class _Arguments(Section):
    trajectory: list[str]
    probe_commands: list[str] = Field(min_length=1)
    reference_probes: dict[str, str] | list[str] | None
    num_trials: PositiveInt


def validate_replay_consistency(
    env_factory: Callable[[], HarborEnvironment],
    task_index: int,
    trajectory: Sequence[str],
    probe_commands: Sequence[str] = DEFAULT_PROBES,
    reference_probes: Mapping[str, str] | Sequence[str] | None = None,
    num_trials: int = 3,
) -> dict[str, Any]:
    """Play `trajectory` in `num_trials` fresh environments, and compare what `probe_commands` then print.

    `reference_probes` is what they printed in the live container, by command or in their order. Neither the trajectory
    nor the probes spend steps or time, and nothing is graded.
    """
    values = (trajectory, probe_commands, reference_probes, num_trials)
    given = validated(_Arguments, dict(zip(_Arguments.model_fields, values, strict=True)), "The call")
    probes, reference = given.probe_commands, given.reference_probes
    if isinstance(reference, list) and len(reference) == len(probes):
        reference = dict(zip(probes, reference, strict=True))
    if isinstance(reference, list) or (reference is not None and reference.keys() != set(probes)):
        raise JobError("`reference_probes` needs one output for each of `probe_commands`, by command or in order.")
    outputs = []
    for _ in range(given.num_trials):
        if not isinstance(env := env_factory(), HarborEnvironment):
            raise JobError("`env_factory` should return an environment from get_environment().")
        with env:
            state, _ = env.reset(options={"task_index": task_index})
            outputs.append(wait(_play_and_probe(env._live(state), given.trajectory, probes)))
    among_trials = _differences(outputs, outputs[0], "trial 0")
    from_reference = _differences(outputs, reference, "the reference") if reference else []
    return {
        "consistent": not among_trials,
        "matches_reference": not from_reference if reference else None,
        "probe_outputs": outputs,
        "divergence_details": among_trials + from_reference,
    }


async def _play_and_probe(episode: Episode, trajectory: list[str], probes: list[str]) -> dict[str, str]:
    sandbox, outputs = episode.sandbox, {}
    exec_context, timeout = sandbox.exec_context, sandbox.prepared.params.exec_timeout
    try:
        for action in trajectory:
            await action_mode(sandbox).play(Turn(action, "", None), math.inf)
        if sandbox.channel.closed:
            await sandbox.reconnect()
        for probe in probes:
            argv = ["bash", "-c", "--", probe]
            status, output = await sandbox.channel.execute(
                argv, timeout=timeout, user=exec_context.user, cwd=exec_context.cwd, env=exec_context.env
            )
            if status is None:
                raise RestoreError(f"The probe {probe!r:.200} took over {timeout:g} s. Raise `exec_timeout`.")
            outputs[probe] = output.text(MAX_CHARS).strip()
    except ContainerDestroyedError as error:
        raise RestoreError(f"The trajectory destroyed the container: {error}.") from error
    return outputs


def _differences(outputs: list[dict[str, str]], expected: dict[str, str], source: str) -> list[str]:
    return [
        f"Trial {trial}: {probe!r} printed {text!r:.200}, and in {source} {expected[probe]!r:.200}."
        for trial, printed in enumerate(outputs)
        for probe, text in printed.items()
        if text != expected[probe].strip()
    ]
