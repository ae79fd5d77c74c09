"""`llenvs-ray run --pilot`."""

import asyncio
from collections.abc import Callable

from rich.filesize import decimal

from llenvs_ray.cli.progress import Display
from llenvs_ray.cli.run import STOPPED, until_stopped
from llenvs_ray.cli.text import duration, plain_console
from llenvs_ray.core.config import Job
from llenvs_ray.jobs import pilot
from llenvs_ray.jobs.run import run_job
from llenvs_ray.jobs.setup import runnable_tasks


def pilot_and_show(job: Job, trajectories: int) -> int:
    console, catalog = plain_console(), asyncio.run(runnable_tasks(job))
    pilot.clear(sample := pilot.sample_of(job, catalog, trajectories))
    try:
        with Display(console) as display:
            complete = asyncio.run(until_stopped(run_job(sample, display), display))
    except asyncio.CancelledError:
        return STOPPED
    finally:
        pilot.mark_as_pilot(sample)
    assert display.latest
    names = {task.key.name for task in catalog.tasks} | {key.name for key in catalog.broken}
    set_aside = len(names & display.latest.set_aside.keys())  # The others are imported trajectories.
    slots, found = max(display.latest.slots, 1), pilot.project(job, catalog, sample, set_aside)
    disk = (
        f"{decimal(round(found.table_bytes))} of tables, {decimal(round(found.file_bytes))} of snapshots and artifacts"
    )
    lines = [
        f"The pilot played {found.sampled} rollouts, with {found.errors} errors, into {sample.output}.",
        "The whole job, with the standard error of each figure:",
        f"  Rollouts:   {_shown(found.rollouts, '{:,.0f}'.format)}",
        f"  Time:       {_shown(found.slot_seconds, lambda s: duration(s / slots))}, with {slots:.0f} rollouts at once",
        f"  Slot-hours: {_shown(found.slot_seconds, lambda s: f'{s / 3600:,.2f}')}",
        f"  Tokens:     {_shown(found.tokens, '{:,.0f}'.format)}",
        f"  Disk:       {decimal(round(found.table_bytes + found.file_bytes))} ({disk})",
        "The time holds if the model answers as quickly under the whole job's load.",
    ]
    if job.branch and job.branch.target_width:
        lines.append("These are upper bounds: a state stops early once its interval is narrow enough.")
    console.print("\n".join(lines), soft_wrap=True)
    return 0 if complete else 1


def _shown(estimate: pilot.Estimate, form: Callable[[float], str]) -> str:
    return form(estimate.total) + (f" +- {form(estimate.error)}" if estimate.error else "")
