"""Finding, filtering and refusing tasks."""

import shutil

import pytest
from support.files import write_files
from support.tasks import write_task

from llenvs_ray.core.errors import JobError, TaskError
from llenvs_ray.core.params import EnvironmentConfig
from llenvs_ray.tasks.catalog import load_catalog
from llenvs_ray.tasks.task import load_task


async def names(folder, **filters):
    catalog = await load_catalog(EnvironmentConfig(params={"dataset_path": folder}, **filters))
    return [task.key.name for task in catalog.tasks]


async def test_tasks_are_sorted_and_filtered(tmp_path):
    for name, difficulty in (("b-net", "hard"), ("a-net", "easy"), ("c", "")):
        write_task(tmp_path / name, toml=f'[metadata]\ndifficulty = "{difficulty}"')
    write_files(tmp_path, {"README.md": "Stray.", "notes/todo.txt": "Stray."})
    assert await names(tmp_path) == await names([tmp_path / "c", tmp_path]) == ["a-net", "b-net", "c"]
    assert await names(tmp_path, difficulties=["easy", "n/a"]) == ["a-net", "c"]
    assert await names(tmp_path, include="*-net", exclude=["a*"]) == ["b-net"]
    with pytest.raises(JobError, match="None of the 3 tasks"):
        await names(tmp_path, include=["z"])
    with pytest.raises(JobError, match="holds no task"):
        await names(tmp_path / "notes")


def test_identities_follow_content_and_not_place(tmp_path):
    first = load_task(write_task(tmp_path / "a/t", dockerfile="", files={"environment/run": "x"}))
    moved = shutil.copytree(tmp_path / "a/t", tmp_path / "b/t")
    assert (load_task(moved).key, load_task(moved).image.identity) == (first.key, first.image.identity)
    write_files(moved, {"instruction.md": "New."})
    assert load_task(moved).key != first.key and load_task(moved).image.identity == first.image.identity
    (moved / "environment/run").chmod(0o755)
    assert load_task(moved).image.identity != first.image.identity


def test_windows_line_endings_and_a_bom_in_the_instruction_change_nothing(tmp_path):
    clean = load_task(write_task(tmp_path))
    toml = (tmp_path / "task.toml").read_text().replace("\n", "\r\n")
    saved = load_task(write_files(tmp_path, {"task.toml": toml, "instruction.md": "\ufeffDo the task.\r\n"}))
    assert (saved.instruction, saved.harbor.config) == (clean.instruction, clean.harbor.config)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"environment": "gpus = 1"}, "a GPU"),
        ({"environment": 'cpus = "many"'}, "environment.cpus"),
        ({"environment": 'env = {K = "${OPENAI_API_KEY}"}'}, "secret OPENAI_API_KEY"),
        ({"environment": 'env = {K = "${NOT_SET_ANYWHERE}"}'}, "NOT_SET_ANYWHERE"),
        ({"toml": '[verifier]\nnetwork_mode = "public"'}, "changes between phases"),
        ({"toml": '[agent]\ncontinue_until_timeout = "yes"'}, "true or false"),
        ({"files": {"task.toml": '[environment]\nnetwork_mode = "allowlist"'}}, "allowlist"),
        ({"files": {"task.toml": ""}}, "neither environment/Dockerfile"),
        ({"files": {"task.toml": "\ufeff[environment]"}}, "byte order mark"),
        ({"files": {"tests/test.sh": "#!/bin/bash\n".encode("utf-16")}}, "byte order mark"),
        ({"files": {"tests/test.sh": "#!/bin/bash\r\necho 1\r\n"}}, "CRLF"),
        ({"files": {"instruction.md": "é".encode("latin-1")}}, "not UTF-8"),
    ],
)
def test_a_task_that_cannot_be_honoured_is_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(TaskError, match=cause):
        raise load_task(write_task(tmp_path, **settings)).refusal(own_runtime=True)


async def test_a_packages_name_is_refused_with_the_way_to_get_it():
    with pytest.raises(JobError, match="harbor download org/set@1"):
        await load_catalog(EnvironmentConfig(name="org/set@1"))
