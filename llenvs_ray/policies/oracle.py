"""The `oracle` policy: plays command t of the task's reference solution at step t.

The solution is sent as ordinary actions, and its files are never left in the container, where a branch could read them.
"""

import asyncio
import base64
import gzip
import io
import random
import re
import shlex
import tarfile
from pathlib import Path

from harbor.utils.env import get_required_host_vars

from llenvs_ray.core.errors import TaskError
from llenvs_ray.core.files import script_text
from llenvs_ray.core.policy_config import OracleConfig
from llenvs_ray.core.records import TaskKey, task_step_at
from llenvs_ray.env.policy import Decision, PolicyInput
from llenvs_ray.policies.decisions import command_decision, submit_decision
from llenvs_ray.sandbox.actions.commands import MAX_COMMAND_BYTES
from llenvs_ray.sandbox.syntax import split_commands
from llenvs_ray.tasks.task import Task

SKIP = ": skipped"
"""Played in place of a command that `noise` skips, so that step t still corresponds to command t."""
_NEEDS_SCRIPT_FILE = re.compile(r"\A#!(?!\S*(env +|/)(ba)?sh *\n)|BASH_SOURCE|dirname +\"?\$\{?0|/solution/")
"""Matches a script that must be run as a file: it has a shebang other than sh or bash, or refers to its own
location."""


class OraclePolicy:
    def __init__(self, config: OracleConfig) -> None:
        self._noise = config.noise
        self._solutions: dict[tuple[TaskKey, int], asyncio.Task[list[str]]] = {}

    async def act(self, policy_input: PolicyInput) -> Decision:
        task_step, start = task_step_at(policy_input.turns)
        if (key := (policy_input.task.key, task_step)) not in self._solutions:
            folder = policy_input.task.steps[task_step].solution
            split = policy_input.params.text_exec_mode == "tmux_session"
            loading = asyncio.to_thread(_solution_commands, policy_input.task, folder, split)
            self._solutions[key] = asyncio.create_task(loading)
        commands, step = await asyncio.shield(self._solutions[key]), len(policy_input.turns) - start
        if step >= len(commands):
            return submit_decision(policy_input)
        is_skipped = random.Random(policy_input.seed).random() < self._noise
        return command_decision(policy_input, SKIP if is_skipped else commands[step], literal=True)


def _solution_commands(task: Task, folder: Path, split: bool) -> list[str]:
    """Turn the solution in `folder` into commands.

    With `split`, a plain script becomes one command for each statement.
    """
    try:
        script = (folder / "solve.sh").read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise TaskError(f"The oracle cannot read solution/solve.sh of {task.key.name}: {error}") from None
    names = task.harbor.file_filter.select(folder).relative_paths
    if len(names) > 1 or _NEEDS_SCRIPT_FILE.search(script):
        commands = [_self_extracting_command(folder, [str(name) for name in names], script)]
    else:
        commands = list(split_commands(script)) if split else [script]
    commands[:1] = [_export_lines(task) + command for command in commands[:1]]
    if any(len(command.encode()) > MAX_COMMAND_BYTES for command in commands):
        raise TaskError(f"The solution of {task.key.name} is over {MAX_COMMAND_BYTES} bytes, the limit for one action.")
    return commands


def _export_lines(task: Task) -> str:
    """Return `export` lines for the solution's variables. Actions are stored, so no value is taken from the host."""
    lines = []
    for name, value in task.harbor.config.solution.env.items():
        for variable, default in get_required_host_vars({name: value}):
            if default is None:
                raise TaskError(f"The solution of {task.key.name} needs ${variable}, which would end up in the data.")
            value = default
        lines.append(f"export {shlex.quote(f'{name}={value}')}\n")
    return "".join(lines)


def _self_extracting_command(folder: Path, names: list[str], script: str) -> str:
    """Return one command that unpacks the solution's folder in the container, runs it and removes it."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name in sorted(names):
            path = folder / name
            if path.is_file():
                data = script.encode() if name == "solve.sh" else path.read_bytes()
                member = tarfile.TarInfo(name)
                member.size, member.mode = len(data), 0o755
                archive.addfile(member, io.BytesIO(data))
    packed = base64.encodebytes(gzip.compress(content.getvalue(), mtime=0)).decode()
    return f"bash -c {shlex.quote(script_text(__package__, 'solve.sh'))} <<'SOLUTION'\n{packed}SOLUTION"
