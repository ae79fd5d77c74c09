"""Apptainer for a user whose namespace has one id. The engine is kept from seeing this user's subuid range."""

import pytest
from support import one_user
from support.files import write_files
from support.host import podman
from support.jobs import JobRun, scripted
from support.registry_server import serving
from support.tasks import BASE, write_task

from llenvs_ray.runtimes.images.podman_store import name_of
from llenvs_ray.tasks.task import load_task

pytestmark = [pytest.mark.user, pytest.mark.own_ray]
HIDE_RANGE = """
import pathlib
def read_text(self, *args, real=pathlib.Path.read_text, **kwargs):
    return "" if str(self) in ("/etc/subuid", "/etc/subgid") else real(self, *args, **kwargs)
pathlib.Path.read_text = read_text
"""


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """The base image is prepared with the range, as on another machine."""
    folder = write_files(tmp_path_factory.mktemp("site"), {"sitecustomize.py": HIDE_RANGE})
    JobRun(folder, write_task(folder / "t"), scripted(), one_user.APPTAINER).run(command="prepare", prefix=["env"])
    return {"env": {"PYTHONPATH": str(folder)}, "prefix": ["env"]}


def test_packages_install_and_states_have_snapshots(tmp_path, options):
    one_user.check_packages_install_and_states_have_snapshots(tmp_path, **options)


def test_a_server_gets_an_exact_snapshot(tmp_path, options):
    one_user.check_a_server_gets_an_exact_snapshot(tmp_path, **options)


def test_a_second_user_is_real_or_refused_by_name(tmp_path, options):
    one_user.check_a_second_user_is_real_or_refused_by_name(tmp_path, **options)


def test_an_image_with_another_users_files_is_refused_by_name_whether_prepared_or_pulled(tmp_path, options):
    prepared = write_task(tmp_path / "prepared", dockerfile="RUN install -d -o 1000 /data")
    JobRun(tmp_path, prepared, scripted(), one_user.APPTAINER).run(command="prepare", prefix=["env"])
    name = name_of(load_task(prepared).image)
    for image, archive in ((name, "owned.tar"), (BASE, "plain.tar")):
        podman("save", "--quiet", "--format=oci-archive", f"--output={tmp_path / archive}", image)
    with serving(tmp_path / "owned.tar") as owned, serving(tmp_path / "plain.tar") as plain:
        for task, registry in (("pulled", owned), ("plain", plain)):
            toml = write_task(tmp_path / task) / "task.toml"
            toml.write_text(toml.read_text().replace(BASE, f"{registry}/image:1"))
        job = JobRun(tmp_path, [prepared, tmp_path / "pulled", tmp_path / "plain"], scripted(), one_user.APPTAINER)
        text = job.run(expect=1, **options)
    assert {row["task_name"]: row["reward"] for row in job.table("rollouts")} == {
        "prepared": None,
        "pulled": None,
        "plain": 1,
    }
    assert text.count("needs several users, because /data is not root's") >= 2
