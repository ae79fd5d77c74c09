"""`llenvs-ray run`: the job, with its display and its signals."""

import asyncio
import signal

from rich.console import Console

from llenvs_ray.cli.progress import Display
from llenvs_ray.cli.summary import show_summary
from llenvs_ray.core.config import Job
from llenvs_ray.scheduler.job import run_job

_STOPPED = 130


def run_and_show(job: Job) -> int:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    try:
        with Display(console) as display:
            complete = asyncio.run(_until_stopped(job, display))
    except asyncio.CancelledError:
        console.print(f"Stopped. What had finished is in {job.output}; the same command resumes.", soft_wrap=True)
        return _STOPPED
    show_summary(console, job.output, counts_unfaithful=bool(job.branch and job.branch.count_unfaithful))
    return 0 if complete else 1


async def _until_stopped(job: Job, display: Display) -> bool:
    running = asyncio.create_task(run_job(job, display))

    def stop() -> None:
        if not running.cancelling():  # A second signal must not cut the clearing up short.
            display.note("Stopping: storing what has finished, and removing the containers.")
            running.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    return await running
