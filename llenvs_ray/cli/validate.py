"""`llenvs-ray validate`: whether each task's reward means anything here, and each state can be restored."""

import asyncio
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from rich.console import Console

from llenvs_ray.cli.progress import Display
from llenvs_ray.cli.text import plain_console, plain_table, printable
from llenvs_ray.cli.validate_restores import audit_as_json, show_audits
from llenvs_ray.core.config import Job
from llenvs_ray.core.params import TaskFault
from llenvs_ray.jobs.restore_audit import audit_restores, collect_once, moves_of, with_stored_states
from llenvs_ray.jobs.screening import Screening, screen
from llenvs_ray.jobs.setup import job_pool, open_runtimes, runnable_tasks


def validate_and_show(job: Job, only: str | None, trials: int, as_json: bool) -> int:
    console = plain_console(width=200)
    # On a cluster, every node must see the temporary dataset.
    parent = next(filter(Path.is_dir, job.output.parents)) if job.cluster.is_external else None
    with tempfile.TemporaryDirectory(prefix="llenvs-ray.validate.", dir=parent) as folder:
        tasks, restores = asyncio.run(_validate(job, only, trials, Path(folder), None if as_json else console))
    if as_json:
        print(json.dumps({"tasks": tasks, "restores": restores}, indent=2))
    elif restores:
        show_audits(console, restores)
    is_sound = all(task["verdict"] in ("sound", "no_oracle") for task in tasks)
    return 0 if is_sound and all(report["safe"] for report in restores) else 1


async def _validate(
    job: Job, only: str | None, trials: int, temporary: Path, console: Console | None
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Screen the tasks and audit the restores, on one pool. The first table goes to `console` once it is known."""
    catalog, display, tasks = await runnable_tasks(job), Display(plain_console(stderr=True)), []
    with open_runtimes(job, catalog) as runtimes:
        async with job_pool(job, catalog, runtimes, [temporary], display.note) as pool:
            if only == "tasks" or (only is None and job.environment.params.verify):
                display.note(f"Trying the oracle, and doing nothing, on {len(catalog.tasks)} tasks.")
                results = await screen(job, pool, runtimes, catalog.tasks, moves_of(job), display.note)
                results |= {key: Screening("untried", None, None, str(error)) for key, error in catalog.broken.items()}
                tasks = [{"task_name": key.name} | asdict(result) for key, result in sorted(results.items())]
                if console:
                    _show(console, tasks)
            if only == "tasks":
                return tasks, []
            if not (played := with_stored_states(job)):
                display.note("The job has no stored states, so its policy plays each task once. Nothing is kept.")
                with display:
                    played = await collect_once(job, catalog, pool, runtimes, temporary, display)
            return tasks, list(map(audit_as_json, await audit_restores(played, catalog, pool, runtimes, trials)))


def _show(console: Console, tasks: list[dict[str, Any]]) -> None:
    table = plain_table("task", "oracle", "no work", "verdict", "detail")
    for task in tasks:
        rewards = ("-" if task[key] is None else f"{task[key]:g}" for key in ("oracle_reward", "idle_reward"))
        table.add_row(printable(task["task_name"]), *rewards, task["verdict"], printable(task["detail"] or ""))
    console.print(table)
    if faults := [fault for fault in get_args(TaskFault) if any(task["verdict"] == fault for task in tasks)]:
        console.print(f"To leave such tasks out, put under `environment`: set_aside: [{', '.join(faults)}]")
