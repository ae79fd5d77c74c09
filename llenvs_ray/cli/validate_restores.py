"""One half of `llenvs-ray validate`: which states are safe under which restore method."""

import asyncio
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from rich.console import Console

from llenvs_ray.cli.progress import Display
from llenvs_ray.cli.text import plain_table, printable
from llenvs_ray.core.config import CollectConfig, Job
from llenvs_ray.core.errors import RolloutError
from llenvs_ray.dataset.folder import Folder
from llenvs_ray.restore.audit import audit
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.scheduler.job import open_runtimes, run_job, runnable_tasks
from llenvs_ray.scheduler.saved import SavedTrajectory, saved_states, trajectories_of
from llenvs_ray.scheduler.sizing import default_capacity

_METHODS = ("replay", "snapshot_fs", "snapshot_exact")
type Report = dict[str, Any]


async def audit_job(job: Job, trials: int, console: Console) -> list[Report]:
    catalog = await runnable_tasks(job)
    # Every node must see it.
    parent = next(filter(Path.is_dir, job.output.parents)) if job.cluster.is_external else None
    with tempfile.TemporaryDirectory(prefix="llenvs-ray.validate.", dir=parent) as folder:
        job = job if saved_states(job) or not job.source else job.model_copy(update={"output": job.source})
        if not saved_states(job):
            console.print("The job has no stored states, so its policy plays each task once. Nothing is kept.")
            params = job.environment.params.model_copy(update={"state_capture_mode": "replay"})
            once = {"output": Path(folder), "collect": CollectConfig(), "branch": None}
            environment = job.environment.model_copy(update={"params": params, "set_aside": []})
            job = job.model_copy(update=once | {"environment": environment})
            with Display(console) as display:
                await run_job(job, display)
        trajectories = trajectories_of(job, catalog, saved_states(job))
        failures = {
            row["task_name"]: row["error_message"]
            for row in Folder(job.output).read("rollouts", ("task_name", "error_message"), derived=True)
        }
        slots = asyncio.Semaphore(max((job.cluster.max_containers or default_capacity(catalog.tasks)) // 2, 1))
        with open_runtimes(job, catalog) as runtimes:
            reports = await asyncio.gather(*(_audit(job, runtimes, each, trials, slots) for each in trajectories))
    played = {each.task.key for each in trajectories}
    for key in sorted({*(task.key for task in catalog.tasks), *catalog.broken} - played):
        problem = catalog.broken.get(key) or failures.get(key.name) or "It has no stored state."
        reports.append(_report(key.name, None, [], str(problem)))
    return reports


async def _audit(
    job: Job, runtimes: dict[str, Runtime], trajectory: SavedTrajectory, trials: int, slots: asyncio.Semaphore
) -> Report:
    name, states = trajectory.task.key.name, trajectory.states
    try:
        async with slots:
            prepared = await trajectory.prepared(job, runtimes)
            found = await audit(prepared, trajectory.turns, [state.checkpoint for state in states], trials)
    except RolloutError as error:
        return _report(name, states[0].rollout_id, [], str(error))
    rows = [
        {"state_id": state.state_id, "step": state.step, "needs_exact": each.needs_exact}
        | {method: {"rating": rating, "reason": why} for method, (rating, why) in each.methods.items()}
        for state, each in zip(states, found, strict=True)
    ]
    return _report(name, states[0].rollout_id, rows, None)


def _report(name: str, rollout_id: str | None, states: list[Report], problem: str | None) -> Report:
    return {
        "task_name": name,
        "rollout_id": rollout_id,
        "safe": not problem and all(any(state[m]["rating"] == "safe" for m in _METHODS) for state in states),
        "needs_exact": any(state["needs_exact"] for state in states),
        "problem": problem,
        "states": states,
    }


def show_audits(console: Console, reports: list[Report]) -> None:
    table = plain_table("task", "steps", *_METHODS, "why")
    for report in reports:
        alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for state in report["states"]:
            reasons = (state[method]["reason"] for method in _METHODS)
            why = "; ".join(dict.fromkeys(reason.removeprefix("not compared: ") for reason in reasons if reason))
            alike[(*(state[method]["rating"] for method in _METHODS), printable(why))].append(str(state["step"]))
        table.add_section()
        if report["problem"]:
            table.add_row(printable(report["task_name"]), "-", "-", "-", "-", "It cannot be played; see below.")
        for number, (cells, steps) in enumerate(alike.items()):
            table.add_row("" if number else printable(report["task_name"]), ", ".join(steps), *cells)
    console.print(table)
    exact = sorted({report["task_name"] for report in reports if report["needs_exact"]})
    lines = [report["problem"] for report in reports if report["problem"]]
    lines += [f"Tasks that need exact snapshots: {', '.join(exact) or 'none'}"]
    if lacking := sorted({report["task_name"] for report in reports if report["needs_exact"] and not report["safe"]}):
        lines.append(f"Some have none here. Under `environment`, try: runtimes: {json.dumps({'gvisor': lacking})}")
    console.print(printable("\n".join(lines)), soft_wrap=True)
