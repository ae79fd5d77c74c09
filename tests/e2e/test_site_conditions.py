"""Jobs work under what clusters and public task sets bring with them."""

import re
import signal

import pytest
from support.files import write_files
from support.host import podman
from support.jobs import JobRun, cli, scripted
from support.model_server import ModelServer
from support.sites import REFUSE_FLOCK
from support.tasks import PASS, write_task
from support.waiting import wait_for


@pytest.mark.own_ray
def test_a_job_is_prepared_killed_and_resumed_in_folders_that_refuse_flock(tmp_path):
    write_files(tmp_path, {"site/sitecustomize.py": REFUSE_FLOCK.format(folder=tmp_path)})
    options = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "prefix": ["env"]}
    sections = {"branch": {"rollouts_per_state": 3, "policy": scripted()}, "snapshots": {"quota_gb": 1}}
    policy = scripted("date +%N >/a", "sleep 2")
    job = JobRun(tmp_path, write_task(tmp_path / "t"), policy, {"image_store": "images"}, **sections)
    job.run(command="prepare", **options)
    job.start(**options)
    wait_for(lambda: job.table("states") or job.process.poll() is not None)
    job.process.kill()
    job.finish(expect=-signal.SIGKILL)
    job.run(**options)
    assert [(row["n"], row["value"]) for row in job.table("values")] == [(3, 1)] * 3
    assert {row["restore_method"] for row in job.table("rollouts", kind="branch")} == {"snapshot_fs"}
    assert (tmp_path / "refused").exists()


@pytest.mark.own_ray
@pytest.mark.parametrize("settings", [{}, {"api": "litellm", "model": "hosted_vllm/m"}], ids=["chat", "litellm"])
def test_a_local_model_server_is_reached_without_the_sites_proxy(tmp_path, model_server, settings):
    job = JobRun(tmp_path, write_task(tmp_path / "t"), model_server.policy | settings)
    with ModelServer() as proxy:
        address = f"http://127.0.0.1:{proxy.server_port}"
        job.run(env={"http_proxy": address, "HTTP_PROXY": address, "no_proxy": "", "NO_PROXY": ""}, prefix=["env"])
    assert {each["path"] for each in model_server.requests} == {"/v1/chat/completions"}
    assert not proxy.requests


def test_a_test_script_with_a_byte_order_mark_is_run_by_bash(play, tmp_path):
    task = write_task(tmp_path / "t", files={"tests/test.sh": f"\ufeff#!/bin/bash\n[[ -d /tests ]] && {PASS}\n"})
    assert play(task).step("SUBMIT").rewards.total == 1


def test_a_dockerfile_is_built_or_podmans_version_is_named(tmp_path):
    version = podman("version", "--format={{.Version}}").strip()
    lines = {(4, 8): "RUN <<END\necho a >/a\nEND", (5, 6): "COPY --link Dockerfile /a"}
    tasks = {first: write_task(tmp_path / f"t{first[0]}", dockerfile=line) for first, line in lines.items()}
    built = {first for first in lines if tuple(map(int, re.findall(r"\d+", version)[:2])) >= first}
    (job := JobRun(tmp_path, list(tasks.values()), scripted())).run(expect=int(len(built) < len(lines)))
    for first, task in tasks.items():
        (row,) = job.table("rollouts", task_name=task.name)
        cause = f"needs Podman {first[0]}.{first[1]}, and this is Podman {version}"
        assert row["reward"] == 1 if first in built else cause in row["error_message"]


@pytest.mark.portable
def test_doctor_tries_the_jobs_own_containers_and_says_what_the_job_will_get(tmp_path):
    def report(task, *flags, expect):
        job = JobRun(tmp_path, task, scripted(), branch={"restore": "auto"})
        return dict(
            line.split(maxsplit=1) for line in cli("doctor", job.path, *flags, expect=expect).stdout.splitlines()
        )

    found = report(write_task(tmp_path / "sound"), expect=0)
    assert found["containers"] == found["snapshot_fs"] == found["snapshot_exact"] == "ok" and "limits" in found
    assert found["restore"] == "files by snapshot_fs, and running processes by snapshot_exact"
    no_start = write_task(tmp_path / "no-start", toml='[agent]\nuser = "absent"')
    assert "absent" in report(no_start, "--node", expect=1)["containers"]
    no_build = write_task(tmp_path / "no-build", dockerfile="RUN false")
    assert report(no_build, expect=1)["containers"] == report(no_build, "--node", expect=0)["containers"] != "ok"
