"""`llenvs-ray doctor JOB`: what would stop that job, found without starting it."""

import asyncio
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import typer
from rich.filesize import decimal

from llenvs_ray.actors.node_check import problems_by_node
from llenvs_ray.cli.doctor import show
from llenvs_ray.cli.doctor_models import NotStartedError, policies_to_try, why_unusable
from llenvs_ray.cli.doctor_runtime import RuntimeExamination
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import LlenvsError
from llenvs_ray.core.files import nearest_existing
from llenvs_ray.jobs.setup import runnable_tasks
from llenvs_ray.runtimes.registry import open_runtime
from llenvs_ray.scheduler.ray_pool import node_config_for

_LEAST_BYTES = 64 * 2**20


def examine_job(job: Job, required: str | None, *, as_node: bool = False) -> bool:
    """Print one line for each check. Return whether the job can run, with the `required` kind of snapshot.

    `as_node` asks only whether this node can take part. It then does not matter if some of the tasks cannot run.
    """
    catalog = asyncio.run(runnable_tasks(job))
    passed = [show("tasks", "\n".join(map(str, catalog.broken.values()))) or as_node]
    passed.append(show("output", _why_unwritable(job.output)))
    for key, policy in policies_to_try(job).items():
        try:
            passed.append(show(key, asyncio.run(why_unusable(job, policy, is_started=as_node))))
        except NotStartedError:
            typer.echo(f"{key:<15} not tried: no server answers yet, and `slurm.model_server` starts one with the job.")
    node_config = node_config_for(
        job.environment, catalog.tasks, job.snapshots.cache_bytes, [nearest_existing(job.output)]
    )
    with ExitStack() as stack:
        for kind, params in node_config.params.items():
            try:
                runtime = stack.enter_context(open_runtime(params))
            except LlenvsError as error:
                passed.append(show(kind, str(error)))
                continue
            passed += [show(kind, None), show("scratch", _why_unwritable(runtime.scratch.resolve().parent))]
            tasks = [each for each in catalog.tasks if job.environment.params_for(*each.names).environment_type == kind]
            examination = RuntimeExamination(job, kind, runtime, {job.restore, required})
            works = asyncio.run(examination.run(tasks))
            passed.append(examination.can_take_part if as_node else works)
        if job.cluster.is_external and not as_node:
            try:
                problems = asyncio.run(problems_by_node(job.cluster, node_config))
            except LlenvsError as error:
                problems = [("cluster", str(error))]
            passed += [show(name, problem) for name, problem in problems]
    return all(passed)


def _why_unwritable(path: Path) -> str | None:
    if not (folder := nearest_existing(path)).is_dir():
        return f"{folder} is no folder"
    if not os.access(folder, os.W_OK):
        return f"{folder} is read-only"
    free = shutil.disk_usage(folder).free
    return f"the disk of {folder} is full, with {decimal(free)} left" if free < _LEAST_BYTES else None
