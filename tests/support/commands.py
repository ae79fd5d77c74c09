"""Runs commands that start no container in the test's own process, which saves the time of their imports."""

import json

import pyarrow.parquet
from harbor.utils.trajectory_validator import TrajectoryValidator
from typer.testing import CliRunner

from llenvs_ray.cli.app import app


def command(*arguments, expect=0):
    """Runs `llenvs-ray` with these arguments, checks its exit code, and returns its output."""
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done.output


def exported(dataset, folder, form, *options):
    (file := folder / "export.parquet").unlink(missing_ok=True)
    command("export", dataset, "--format", form, "--output", file, *options)
    return pyarrow.parquet.read_table(file).to_pylist()


def atif_files(dataset, folder):
    command("export", dataset, "--format", "atif", "--output", folder)
    for file in (files := sorted(folder.glob("*.json"))):
        assert (validator := TrajectoryValidator()).validate(file), validator.get_errors()
    return {file.stem: json.loads(file.read_bytes()) for file in files}
