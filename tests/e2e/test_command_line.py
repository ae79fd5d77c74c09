"""`llenvs-ray init`, `--help`, and how `llenvs-ray run` refuses a bad job."""

import pytest
from support.files import files_in, write_files
from support.host import own_store
from support.jobs import NON_ASCII_JOB, cli
from support.paths import STARTER
from support.tasks import BASE, write_task


def test_init_writes_the_example_beside_other_files_and_says_what_to_run(tmp_path):
    folder = write_files(tmp_path / "my jobs", {"notes.txt": "mine"})
    assert cli("init", folder).stdout.endswith(f"llenvs-ray run '{folder}/job.yaml'\n")
    assert files_in(folder) == files_in(STARTER) | {"notes.txt": b"mine"}


def test_without_the_base_image_the_example_is_on_a_public_one(tmp_path):
    said = cli("init", tmp_path / "new/first", env=own_store(tmp_path / "store")).stdout
    written = files_in(tmp_path / "new/first")
    assert "the first run pulls" in said and not any(BASE.encode() in content for content in written.values())
    assert written["tasks/broken-backup/environment/Dockerfile"].startswith(b"FROM docker.io/library/debian:")


@pytest.mark.parametrize(
    ("mine", "message"),
    [("first/job.yaml", "job.yaml exists"), ("first/tasks/a/task.toml", "tasks exists"), ("first", "is not a folder")],
)
def test_init_overwrites_nothing(tmp_path, mine, message):
    write_files(tmp_path, {mine: "mine"})
    assert message in cli("init", tmp_path / "first", expect=2).stderr
    assert files_in(tmp_path) == {mine: b"mine"}


def test_help_imports_none_of_the_large_packages():
    said = cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in said.splitlines()}
    assert "typer" in imported and not imported & {"harbor", "ray", "pyarrow", "pydantic", "podman", "rich"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "Cannot read the job file"),
        ({"job.yaml": NON_ASCII_JOB + "sede: 1"}, "did you mean `seed`"),
        ({"job.yaml": NON_ASCII_JOB.replace("tâches", "nowhere")}, "Check `dataset_path`"),
        ({"job.yaml": NON_ASCII_JOB, "tâches/task.toml": "x"}, "not valid TOML"),
        ({"job.yaml": NON_ASCII_JOB, "runs/a/thesis.txt": "mine"}, "holds other files"),
        ({"job.yaml": NON_ASCII_JOB, "runs/a/manifest.json": "{}"}, "another program's"),
        ({"job.yaml": NON_ASCII_JOB, "runs/a/manifest.json": '{"format_version": 99}'}, "Upgrade llenvs-ray"),
        ({"job.yaml": NON_ASCII_JOB, "runs": "a file"}, "Cannot write to"),
    ],
)
def test_the_command_exits_with_2_and_a_short_message_and_overwrites_nothing(tmp_path, files, message):
    write_task(tmp_path / "tâches")
    write_files(tmp_path, files)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    done = cli("run", tmp_path / "job.yaml", expect=2)
    assert message in done.stderr and len(done.stderr.splitlines()) <= 3
    assert {path: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()} == before
