"""Implements `llenvs-ray import` and `llenvs-ray export`."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import typer

from llenvs_ray.cli.text import printable
from llenvs_ray.core.params import EnvironmentConfig
from llenvs_ray.exports.selection import Selection
from llenvs_ray.exports.writing import export
from llenvs_ray.imports.importer import Importer
from llenvs_ray.tasks.catalog import load_catalog


def import_and_show(sources: Sequence[Path], output: Path, tasks: Path | None, mode: str | None) -> int:
    """Import trajectories, print a summary, and return the exit code."""
    environment = tasks and EnvironmentConfig.model_validate({"params": {"dataset_path": tasks}})
    given = asyncio.run(load_catalog(environment)).tasks if environment else ()
    importer = Importer(given, mode, lambda message: typer.echo(printable(message), err=True))
    importer.write(sources, output)
    typer.echo(f"Imported {importer.counts.total()} trajectories with {importer.n_states} states into {output}.")
    typer.echo(f"To branch them, name it in `branch.from` of a job with `text_exec_mode: {importer.mode}`.")
    return 1 if importer.n_refused else 0


def export_and_show(selection: Selection, name: str, output: Path, validation: float) -> None:
    """Write an export, and print how many rows it has and what was left out."""
    counts = export(selection, name, output, validation)
    splits = f" ({', '.join(f'{count} {split}' for split, count in counts.items())})" if validation else ""
    noun = ("file" if name == "atif" else "row") + "s" * (counts.total() != 1)
    typer.echo(f"Wrote {counts.total()} {noun}{splits} to {output}.")
    for reason, count in (+selection.skipped).most_common():
        typer.echo(f"Left out: {count} {reason}")
