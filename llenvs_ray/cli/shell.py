"""`llenvs-ray shell`: an interactive shell in a copy of a saved state. The dataset is only read."""

import asyncio
import signal
import subprocess
import sys

import typer

from llenvs_ray.cli.text import printable
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.files import script_text
from llenvs_ray.dataset.folder import Folder
from llenvs_ray.restore.restoring import restore
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.runtimes.base import users_script
from llenvs_ray.runtimes.programs import ENV
from llenvs_ray.scheduler.job import open_runtimes, runnable_tasks
from llenvs_ray.scheduler.saved import saved_states, trajectories_of
from llenvs_ray.tasks.catalog import Catalog

_FAITHFUL = {True: "faithful", None: "not checked in full", False: "NOT FAITHFUL"}


async def open_shell(job: Job, state_id: str) -> int:
    """Returns the shell's exit status."""
    states = saved_states(job)
    match [state for state in states if state.state_id.startswith(state_id)]:
        case [state]:
            own = [other for other in states if other.rollout_id == state.rollout_id]
        case found:
            raise JobError(f"{len(found)} states have an id that starts with {state_id!r}. See {job.output}/states.")
    if not (trajectories := trajectories_of(job, await runnable_tasks(job), own)):
        raise JobError(f"Task {state.task.name} is gone. Say where it is: environment.params.dataset_path=FOLDER.")
    with open_runtimes(job, Catalog((trajectories[0].task,), {})) as runtimes:
        prepared, store = await trajectories[0].prepared(job, runtimes), SnapshotStore(Folder(job.output).snapshots)
        earlier = [other.checkpoint for other in own[: state.step]]
        episode = await restore(prepared, state.checkpoint, trajectories[0].turns[: state.step], store, earlier)
        try:
            way = episode.restored
            assert way is not None
            how = f"by {way.method}, {_FAITHFUL[way.faithful]}" + (f" ({way.reason})" if way.reason else "")
            typer.echo(printable(f"Step {state.step} of {state.task.name}, {how}. Changes are not kept."), err=True)
            exec_context, script = episode.sandbox.exec_context, users_script() + script_text(__package__, "visit.sh")
            argv = [
                "bash",
                "-c",
                script,
                "visit",
                exec_context.user,
                exec_context.cwd,
                exec_context.env.get("HOME", ""),
            ]
            command = episode.sandbox.container.terminal(argv, tty=sys.stdin.isatty())
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: None)  # Ctrl-C is for the shell.
            return await asyncio.to_thread(subprocess.call, command, env=ENV)
        finally:
            await episode.sandbox.close()
