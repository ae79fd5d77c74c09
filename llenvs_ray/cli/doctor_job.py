"""`llenvs-ray doctor JOB`: what would stop that job, found without starting it."""

import asyncio
import os
import shutil
from collections.abc import Set
from contextlib import ExitStack
from pathlib import Path

import typer
from rich.filesize import decimal

from llenvs_ray.actors.node_check import problems_by_node
from llenvs_ray.cli.doctor import show, show_gvisor, show_snapshot
from llenvs_ray.cli.doctor_models import NotStartedError, policies_to_try, why_unusable
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import LlenvsError
from llenvs_ray.jobs.setup import runnable_tasks
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.programs import which
from llenvs_ray.runtimes.registry import RUNTIMES, open_runtime
from llenvs_ray.scheduler.ray_pool import node_config_for
from llenvs_ray.tasks.task import Task

_LEAST_BYTES = 64 * 2**20


def examine_job(job: Job, required: str | None) -> bool:
    """Print one line for each check. Return whether the job can run, with the `required` kind of snapshot."""
    catalog = asyncio.run(runnable_tasks(job))
    passed = [show("tasks", "\n".join(map(str, catalog.broken.values())))]
    passed.append(show("output", _why_unwritable(job.output)))
    for key, policy in policies_to_try(job).items():
        try:
            passed.append(show(key, asyncio.run(why_unusable(job, policy))))
        except NotStartedError:
            typer.echo(f"{key:<15} not tried: no server answers yet, and `slurm.model_server` starts one with the job.")
    node_config = node_config_for(job.environment, catalog.tasks, job.snapshots.cache_bytes, [_existing(job.output)])
    with ExitStack() as stack:
        for kind, params in node_config.params.items():
            try:
                runtime = stack.enter_context(open_runtime(params))
            except LlenvsError as error:
                passed.append(show(kind, str(error)))
            else:
                passed += [show(kind, None), show("scratch", _why_unwritable(runtime.scratch.resolve().parent))]
                task = next(each for each in catalog.tasks if _runtime_of(job, each) == kind)
                passed.append(_show_snapshots(kind, runtime, task, {job.restore, required}))
        may_use_gvisor = job.restore == "auto" and which("podman") and node_config.params.keys() & RUNTIMES.keys()
        if "gvisor" not in node_config.params and (required == "gvisor" or may_use_gvisor):
            passed.append(show_gvisor() or required != "gvisor")
        if job.cluster.is_external:
            try:
                problems = asyncio.run(problems_by_node(job.cluster, node_config))
            except LlenvsError as error:
                problems = [("cluster", str(error))]
            passed += [show(name, problem) for name, problem in problems]
    return all(passed)


def _runtime_of(job: Job, task: Task) -> str:
    return job.environment.params_for(*task.names).environment_type


def _show_snapshots(kind: str, runtime: Runtime, task: Task, wanted: Set[str | None]) -> bool:
    """Try the kinds of snapshot that are `wanted`. A job runs under `auto` even if exact snapshots fail."""
    needed = {method for method in ("snapshot_fs", "snapshot_exact") if method in wanted}
    if kind == "gvisor" and "gvisor" in wanted:
        needed.add("snapshot_exact")
    tried = needed | ({"snapshot_exact"} if "auto" in wanted and runtime.builds_images else set())
    return needed <= {method for method in sorted(tried) if show_snapshot(kind, runtime, method, task.image)}


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _why_unwritable(path: Path) -> str | None:
    if not (folder := _existing(path)).is_dir():
        return f"{folder} is no folder"
    if not os.access(folder, os.W_OK):
        return f"{folder} is read-only"
    free = shutil.disk_usage(folder).free
    return f"the disk of {folder} is full, with {decimal(free)} left" if free < _LEAST_BYTES else None
