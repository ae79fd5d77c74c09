"""Looking at tasks without starting them: the adapter's other methods, and `llenvs-ray tasks`."""

import json

import pytest
from harbor.models.task.task import Task
from support import IS_ROOT, JobRun, cli, scripted, write_files, write_task

from llenvs_ray import HarborAdapter, LlenvsError


@pytest.fixture
def folder(tmp_path):
    write_task(tmp_path / "set/plain", toml='[metadata]\ndifficulty = "easy"\n[agent]\ntimeout_sec = 60')
    write_task(tmp_path / "set/gpu", environment="gpus = 1", toml='[metadata]\ndifficulty = "hard"')
    write_task(tmp_path / "set/pair", files={"environment/docker-compose.yaml": "services: {db: {image: db}}"})
    return tmp_path / "set"


def test_tasks_are_harbors_own_and_loaded_once_until_they_change(folder):
    tasks = HarborAdapter().load_tasks(dataset_path=folder)
    assert [(type(task), task.name) for task in tasks] == [(Task, "gpu"), (Task, "pair"), (Task, "plain")]
    write_files(folder, {"plain/instruction.md": "New."})
    again = HarborAdapter().load_tasks(dataset_path=folder)
    assert [old is new for old, new in zip(tasks, again, strict=True)] == [True, True, False]
    assert again[2].instruction == "New."
    given = HarborAdapter().get_task_difficulties(tasks=again[::-1])
    assert list(given.items()) == [("plain", "easy"), ("pair", "n/a"), ("gpu", "hard")]


def test_a_task_that_needs_a_gpu_keeps_its_index_and_is_refused_by_name(make_env, folder):
    with pytest.warns(UserWarning, match="gpu cannot be used: it needs a GPU"):
        env = make_env(folder)
    assert len(env) == 3 and env.reset(options={"task_index": 2})[1]["task_name"] == "plain"
    with pytest.raises(LlenvsError, match="a GPU"):
        env.reset()
    with pytest.raises(LlenvsError, match="a GPU"):
        make_env(folder, difficulties={"hard"})


@pytest.mark.portable
def test_snapshot_eligibility(folder):
    def codes(**params):
        found = HarborAdapter().inspect_snapshot_eligibility(dataset_path=folder, **params)
        assert all(each.eligible != bool(each.reason_detail) for each in found)
        return [(each.task_index, each.task_name, each.reason_code) for each in found]

    plain = None if IS_ROOT else "unsupported_machine"
    assert codes() == [(0, "gpu", "unsupported_task"), (1, "pair", "multi_container"), (2, "plain", plain)]
    assert codes(environment_type="modal", difficulties={"easy"}) == [(0, "plain", "unsupported_runtime")]


def test_the_command_lists_a_folder_a_job_or_a_registry(folder, tmp_path):
    def tasks(*arguments, expect=0):
        done = cli("tasks", *arguments, expect=expect)
        return done.stdout + done.stderr

    write_task(folder / "torn", files={"task.toml": "["})
    text = tasks(folder)
    assert ["2", "plain", "easy", "60", "s"] in [line.split()[:5] for line in text.splitlines()]
    assert "needs a GPU" in text and "torn cannot be used" in text and "a compose task" in text
    job = JobRun(tmp_path, folder, scripted())
    rows = json.loads(tasks(job.path, "--json", "--difficulty=n/a", "--difficulty=easy"))
    assert [(row["task_index"], row["task_name"], bool(row["problem"])) for row in rows] == [
        (0, "pair", False),
        (1, "plain", False),
        (None, "torn", True),
    ]
    assert "no job file and no folder" in tasks(tmp_path / "typo", expect=2)
    datasets = [{"name": "set", "version": version, "description": "", "tasks": []} for version in "21"]
    registry = write_files(tmp_path, {"registry.json": json.dumps(datasets)}) / "registry.json"
    assert tasks("--registry", registry).split() == ["set@1", "set@2"]
    assert HarborAdapter().list_environments(registry_path=registry) == ["set@1", "set@2"]
