"""podman-hpc, beyond the contract suite. Its image mounts need FUSE, which only root may have here."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.compose_tasks import SHOP, compose_task
from support.files import write_files
from support.jobs import JobRun, cli, demo, scripted
from support.paths import CLI
from support.refused_dumps import check_a_task_moves
from support.tasks import write_task

pytestmark = pytest.mark.root
HPC = {"environment_type": "podman-hpc"}


def test_the_demo_gives_values(tmp_path, monkeypatch):
    monkeypatch.setenv("PMI_FD", "0")  # As under srun.
    demo(tmp_path, "podman-hpc")


def test_a_compose_task_reaches_its_services(play, tmp_path):
    run = play(compose_task(tmp_path / "shop", SHOP, dockerfile=""), **HPC)
    assert run("curl -s web/name files/name; echo mine >/site/mine").split() == ["web", "files"]
    assert run.step("SUBMIT").rewards.total == 1


@pytest.fixture
def node(tmp_path):
    """Gives a node's variables: its own Podman store, and the squashed images of all."""
    real = Path(sys.executable).with_name("podman-hpc")
    spy = f'#!/bin/sh\n[ "$1" = migrate ] && echo >>{tmp_path}/migrations\nexec {real} "$@"\n'
    (write_files(tmp_path, {"bin/podman-hpc": spy}) / "bin/podman-hpc").chmod(0o755)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # Podman takes a runroot of 50 characters at most.
        yield lambda name: {
            "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
            "SQUASH_DIR": str(tmp_path / "squashed"),
            "PODMANHPC_GRAPH_ROOT": f"{tmp_path}/{name}/graph",
            "PODMANHPC_RUN_ROOT": f"{short}/{name}",
        }


def test_two_nodes_migrate_an_image_once_and_the_result_is_checked(tmp_path, node):
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("echo hi"), HPC | {"image_store": "shelf"})
    failed = cli("prepare", job.path, env=node("broken") | {"PODMANHPC_MKSQUASHFS_BIN": "/bin/false"}, expect=1)
    assert "did not migrate" in failed.stdout
    assert (tmp_path / "squashed/overlay-images/images.json").read_text() == "[]"
    (tmp_path / "migrations").unlink()
    both = [subprocess.Popen([CLI, "prepare", job.path], env=os.environ | node(name)) for name in "ab"]
    assert [process.wait() for process in both] == [0, 0]
    job.run(env=node("c"))
    assert job.table("steps")[0]["observation"] == "hi" and (tmp_path / "migrations").read_text() == "\n"
    assert not list(tmp_path.glob("c/graph/overlay/*/diff/*"))


def test_a_node_makes_images_that_share_layers_with_those_that_another_has_squashed(tmp_path, node):
    task = write_task(tmp_path / "t", dockerfile="RUN echo first >/built")
    job = JobRun(tmp_path, task, scripted("cat /built /added; env | grep HPC"), HPC | {"image_store": "shelf"})
    cli("prepare", job.path, env=node("a"))
    write_task(task, dockerfile="RUN echo second >/built")
    cli("prepare", job.path, env=node("b"))
    write_files(tmp_path, {"setup.sh": "echo third >/added\n"})
    added = "environment.params.setup_script=setup.sh"
    assert "only in squashed form" in cli("prepare", job.path, added, env=node("c"), expect=1).stdout
    cli("prepare", job.path, added, env=node("b"))
    job.run(added, env=node("c"))
    assert job.table("steps", step=0)[0]["observation"].split() == ["second", "third"]


def test_a_task_moves_to_gvisor_on_its_squashed_image(tmp_path):
    check_a_task_moves(tmp_path, **HPC)
