"""`llenvs-ray prepare`: all that needs a network or a build, once, into storage that the compute nodes see."""

import typer

from llenvs_ray.cli.text import printable
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import RolloutError
from llenvs_ray.jobs.setup import open_runtimes, runnable_tasks
from llenvs_ray.sandbox.prepared_task import prepare_task
from llenvs_ray.tasks.registry import prepare_dataset


async def prepare_job(job: Job) -> bool:
    """True if every task is ready."""
    environment, params = job.environment, job.environment.params
    if environment.name and not (params.tasks or params.dataset_path):
        await prepare_dataset(environment.name, params)
    catalog = await runnable_tasks(job)
    problems = {key.name: str(error) for key, error in catalog.broken.items()}
    ready, images = 0, set[str]()
    with open_runtimes(job, catalog) as runtimes:
        for number, task in enumerate(catalog.tasks, 1):
            own = environment.params_for(*task.names)
            runtime = runtimes[own.environment_type].updating_image_store()
            try:
                prepared = await prepare_task(runtime, task, own)
            except RolloutError as error:
                problems[task.key.name], outcome = str(error), "failed"
            else:
                ready, outcome = ready + 1, "ready" if runtime.builds_images else "is built by Harbor, as it starts"
                images |= prepared.image_ids if runtime.builds_images else set()
                await runtime.retire(task.image, prepared.image)
            typer.echo(printable(f"[{number}/{len(catalog.tasks)}] {task.key.name}: {outcome}"))
    for name, problem in problems.items():
        typer.echo(printable(f"{name}: {problem}"))
    typer.echo(f"Tasks ready: {ready}, on {len(images)} images in {params.shared_images}. Failed: {len(problems)}.")
    return not problems
