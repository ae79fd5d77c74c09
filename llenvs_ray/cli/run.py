"""`llenvs-ray run`: the job, with its display and its signals."""

import asyncio
import signal
from collections.abc import Collection, Coroutine
from typing import Any

from llenvs_ray.cli.progress import Display
from llenvs_ray.cli.summary import show_summary
from llenvs_ray.cli.text import plain_console
from llenvs_ray.core.config import Job
from llenvs_ray.core.garbage import collect_garbage_rarely
from llenvs_ray.jobs.run import run_job
from llenvs_ray.report.health import health_of
from llenvs_ray.runtimes import deadlines

STOPPED = 130


def run_and_show(job: Job, retry: Collection[str] | None) -> int:
    console = plain_console()
    collect_garbage_rarely()
    try:
        with Display(console) as display:
            complete = asyncio.run(until_stopped(run_job(job, display, retry), display))
    except asyncio.CancelledError:
        console.print(f"Stopped. What had finished is in {job.output}; the same command resumes.", soft_wrap=True)
        return STOPPED
    health = health_of(job.output)
    show_summary(console, job.output, health, counts_unfaithful=bool(job.branch and job.branch.count_unfaithful))
    return 0 if complete and not health.without_value else 1


async def until_stopped[T](work: Coroutine[Any, Any, T], display: Display) -> T:
    running = asyncio.create_task(work)

    def stop() -> None:
        if not running.cancelling():  # A second signal must not cut the clearing up short.
            display.note("Stopping: storing what has finished, and removing the containers.")
            running.cancel()

    def cut_calls_short(*_: object) -> None:
        """This runs at once, even while a call to another program blocks the event loop. `stop` runs after that."""
        if not running.cancelling():
            deadlines.hurry()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
        signal.signal(number, cut_calls_short)
    return await running
