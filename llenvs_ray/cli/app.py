"""The commands, their flags and their exit codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from llenvs_ray.core.errors import JobError, LlenvsError

app = typer.Typer(
    help="Monte Carlo rollouts from saved container states, into Parquet.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


Overrides = Annotated[list[str] | None, typer.Argument(help="Keys to change, as key.path=value.")]


class Snapshot(StrEnum):
    snapshot_fs = "snapshot_fs"
    snapshot_exact = "snapshot_exact"
    gvisor = "gvisor"


@app.command()
def run(
    job: Annotated[Path, typer.Argument(help="The job file, in YAML.")],
    overrides: Overrides = None,
) -> None:
    """Run a job, or resume it.

    Exits with 0 when every rollout is stored with status ok, 1 when some are not, 2 for a bad job and 130 when stopped.
    """
    from llenvs_ray.core.jobfile import load_job

    with _plain_errors():
        loaded = load_job(job, overrides or ())
        from llenvs_ray.cli.run import run_and_show

        raise typer.Exit(run_and_show(loaded))


@app.command()
def validate(
    job: Annotated[Path, typer.Argument(help="A job file, or a dataset's folder.")],
    overrides: Overrides = None,
    trials: Annotated[int, typer.Option(min=1, help="How often to replay each trajectory.")] = 2,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Try which restore methods are safe for each state, and name the tasks that need exact snapshots.

    Exits with 0 when every state has a safe method here, 1 when some do not, and 2 for a bad job.
    """
    from llenvs_ray.cli.validate import validate_and_show
    from llenvs_ray.core.jobfile import load_job
    from llenvs_ray.dataset.manifest import job_of

    with _plain_errors():
        raise typer.Exit(
            validate_and_show((job_of if job.is_dir() else load_job)(job, overrides or ()), trials, as_json)
        )


@app.command()
def shell(
    dataset: Annotated[Path, typer.Argument(help="A job's output folder.")],
    state_id: Annotated[str, typer.Argument(help="A state's id, or the start of it.")],
    overrides: Overrides = None,
) -> None:
    """Open a shell in a copy of a saved state."""
    import asyncio

    from llenvs_ray.cli.shell import open_shell
    from llenvs_ray.dataset.manifest import job_of

    with _plain_errors():
        raise typer.Exit(asyncio.run(open_shell(job_of(dataset, overrides or ()), state_id)))


@app.command()
def tasks(
    source: Annotated[str | None, typer.Argument(help="A job file, a folder, or name@version.")] = None,
    difficulty: Annotated[list[str] | None, typer.Option(help="Keep this difficulty. Can be repeated.")] = None,
    registry: Annotated[str | None, typer.Option(help="The path or address of a registry.json.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List tasks, and why any would be refused. Without a source, list the registry's datasets."""
    from llenvs_ray.cli.tasks import show_tasks

    with _plain_errors():
        show_tasks(source, difficulty or [], registry, as_json)


@app.command()
def doctor(
    require: Annotated[Snapshot | None, typer.Option(help="Also fail unless this kind of snapshot works.")] = None,
) -> None:
    """Try containers, limits and snapshots on this machine. Exits with 1 if no job could run."""
    from llenvs_ray.cli.doctor import examine

    with _plain_errors():
        raise typer.Exit(0 if examine(require) else 1)


@app.command()
def clean(images: Annotated[bool, typer.Option("--images", help="Also remove the built task images.")] = False) -> None:
    """Remove the containers, mounts and scratch files of runs that were killed. Running jobs are left alone."""
    from llenvs_ray.runtimes.podman.images import remove_task_images
    from llenvs_ray.runtimes.podman.session import remove_abandoned

    with _plain_errors():
        typer.echo(f"Runs cleared up after: {len(remove_abandoned())}")
        if images:
            typer.echo(f"Task images removed: {remove_task_images()}")


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except LlenvsError as error:
        from llenvs_ray.cli.text import printable

        typer.echo(f"Error: {printable(str(error))}", err=True)
        raise typer.Exit(2 if isinstance(error, JobError) else 1) from None
