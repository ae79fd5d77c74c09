"""`llenvs-ray serve`: the service, with its display and its signals."""

import asyncio
import resource
from contextlib import suppress

from llenvs_ray.cli.progress import Display
from llenvs_ray.cli.run import STOPPED, until_stopped
from llenvs_ray.cli.text import plain_console
from llenvs_ray.core.config import Job
from llenvs_ray.core.garbage import collect_garbage_rarely
from llenvs_ray.service.serving import serve


def serve_and_show(job: Job, host: str, port: int) -> int:
    console = plain_console()
    collect_garbage_rarely()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each unfinished request has a connection.
    with suppress(asyncio.CancelledError), Display(console) as display:
        asyncio.run(until_stopped(serve(job, host, port, display), display))
    console.print(f"Stopped. What had finished is in {job.output}; the same command serves it again.", soft_wrap=True)
    return STOPPED
