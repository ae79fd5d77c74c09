"""The engine's private copy of a task matches the folder that was loaded."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from support.files import write_files
from support.tasks import write_task

from llenvs_ray.core.errors import JobError
from llenvs_ray.tasks import copies
from llenvs_ray.tasks.task import load_task


def copied(folder, store):
    return copies.from_copy(load_task(folder), store, graded=True)


def test_a_copy_keeps_the_tasks_key_image_modes_and_links(tmp_path):
    write_files(tmp_path, {"common/Dockerfile": "FROM scratch\n", "common/data": "old"})
    task = write_task(tmp_path / "t", dockerfile="", files={"tests/big": b"x" * 10**6, "tests/__pycache__/a.pyc": ""})
    shutil.rmtree(task / "environment")
    (task / "environment").symlink_to("../common")
    (tmp_path / "common/python").symlink_to("/usr/bin/env")
    (task / "tests/absolute").symlink_to(task / "tests/big")
    (task / "tests/big").chmod(0o640)
    original, copy = load_task(task), copied(task, tmp_path / "store")
    paths = copy.harbor.paths
    assert (copy.key, copy.names, copy.image.identity) == (original.key, original.names, original.image.identity)
    assert copy.image.name == f"{task}/environment/Dockerfile"
    assert sorted(os.listdir(paths.tests_dir)) == ["absolute", "big", "test.sh"]
    assert (paths.tests_dir / "absolute").resolve() == paths.tests_dir / "big"
    assert (paths.tests_dir / "big").stat().st_mode & 0o777 == 0o640
    assert os.readlink(paths.environment_dir / "python") == "/usr/bin/env"
    assert len(pickle.dumps(copy)) < 20_000
    (tmp_path / "common/data").write_text("new")
    assert (paths.environment_dir / "data").read_text() == "old"
    assert (copied(task, tmp_path / "store").harbor.paths.environment_dir / "data").read_text() == "new"


def test_a_copy_is_made_once_mended_when_purged_and_removed_when_long_unused(tmp_path):
    task, store = write_task(tmp_path / "t"), tmp_path / "store"
    script = copied(task, store).harbor.paths.test_path
    made = script.stat().st_ino
    assert copied(task, store).harbor.paths.test_path.stat().st_ino == made
    script.unlink()
    assert copied(task, store).harbor.paths.test_path.read_text() == (task / "tests/test.sh").read_text()
    os.utime(next(store.glob("*/*/.checksum")), (0, 0))
    copies._remove_unused.cache_clear()
    copied(write_task(tmp_path / "other"), store)
    assert not script.exists()


def test_a_store_that_cannot_be_written_is_done_without(tmp_path):
    task = write_task(tmp_path / "t")
    script = copied(task, Path("/dev/null/store")).harbor.paths.test_path
    shutil.rmtree(task)
    assert script.is_file()


def test_an_edit_between_the_checksum_and_the_copy_is_refused(tmp_path):
    task = load_task(write_task(tmp_path / "t"))
    write_task(tmp_path / "t", "edited")
    with pytest.raises(JobError, match="was edited while it was being read"):
        copies.from_copy(task, tmp_path / "store", graded=True)
