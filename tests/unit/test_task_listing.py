"""The adapter and `llenvs-ray tasks` list tasks without starting them."""

import json
from functools import partial

import pytest
from harbor.models.task.task import Task
from support.commands import command
from support.files import write_files
from support.jobs import JobRun, scripted
from support.tasks import write_mixed_tasks, write_task

from llenvs_ray import HarborAdapter


@pytest.fixture
def folder(tmp_path):
    return write_mixed_tasks(tmp_path / "set")


def test_tasks_are_harbors_own_and_loaded_once_until_they_change(folder):
    tasks = HarborAdapter().load_tasks(dataset_path=folder)
    assert [(type(task), task.name) for task in tasks] == [(Task, "gpu"), (Task, "pair"), (Task, "plain")]
    write_files(folder, {"plain/instruction.md": "New."})
    again = HarborAdapter().load_tasks(dataset_path=folder)
    assert [old is new for old, new in zip(tasks, again, strict=True)] == [True, True, False]
    assert again[2].instruction == "New."
    given = HarborAdapter().get_task_difficulties(tasks=again[::-1])
    assert list(given.items()) == [("plain", "easy"), ("pair", "n/a"), ("gpu", "hard")]


def test_the_command_lists_a_folder_a_job_or_a_registry(folder, tmp_path):
    tasks = partial(command, "tasks")
    write_task(folder / "torn", files={"task.toml": "["})
    text = tasks(folder)
    assert ["2", "plain", "easy", "60", "s"] in [line.split()[:5] for line in text.splitlines()]
    assert "needs a GPU" in text and "torn cannot be used" in text
    job = JobRun(tmp_path, folder, scripted())
    rows = json.loads(tasks(job.path, "--json", "--difficulty=n/a", "--difficulty=easy"))
    assert [(row["task_index"], row["task_name"], bool(row["problem"])) for row in rows] == [
        (0, "pair", False),
        (1, "plain", False),
        (None, "torn", True),
    ]
    assert "neither a job file nor a folder" in tasks(tmp_path / "typo", expect=2)
    datasets = [{"name": "set", "version": version, "description": "", "tasks": []} for version in "21"]
    registry = write_files(tmp_path, {"registry.json": json.dumps(datasets)}) / "registry.json"
    assert tasks("--registry", registry).split() == ["set@1", "set@2"]
    assert HarborAdapter().list_environments(registry_path=registry) == ["set@1", "set@2"]
