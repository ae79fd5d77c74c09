"""Kills, full disks and the machine's limits."""

import json
import random
import subprocess
from collections import Counter
from contextlib import contextmanager

import pyarrow.dataset
import pytest
from support.chaos import kill_in_turn
from support.files import write_files
from support.host import own_store
from support.jobs import JobRun, cli, scripted
from support.tasks import BASE, write_task
from support.waiting import wait_for


@contextmanager
def small_disk(folder, size):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder], check=True)
    try:
        yield lambda options: subprocess.run(["mount", "-o", f"remount,{options}", folder], check=True)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.own_ray
def test_through_random_kills_each_rollout_is_stored_once_and_nothing_is_left(tmp_path):
    targets = ["service", "driver", "container", "actor", "container"]
    kills, rows = kill_in_turn(tmp_path, targets, random.Random(0), per_state=1, branch_seconds=3)
    assert set(kills) == {"container", "actor", "service", "driver"} and any(row["attempts"] > 1 for row in rows)


def test_a_task_that_always_fails_is_set_aside_and_a_later_run_retries_its_errors(tmp_path):
    write_task(tmp_path / "tasks/good")
    write_task(tmp_path / "tasks/bad", '[ "$MENDED" ] && echo 1 >/logs/verifier/reward.txt')
    sections = {"collect": {"trajectories_per_task": 12}, "cluster": {"max_containers": 2}}
    job = JobRun(tmp_path, tmp_path / "tasks", scripted(), {"pass_env": "MENDED"}, **sections)
    assert "Skipping bad. 10 of its rollouts in a row failed" in job.run(expect=1)
    causes, good = Counter(row["error"] for row in job.table("rollouts")), job.table("rollouts", task_name="good")
    assert causes[None] == 12 == causes["verifier_failed"] + causes["task_set_aside"] and causes["task_set_aside"] >= 1
    status = json.loads(cli("status", job.output, "--json").stdout)
    assert status["errors"] == {cause: count for cause, count in causes.items() if cause}
    assert (status["state"], status["set_aside"]) == ("finished", {"bad": "task_set_aside"})

    assert "is not an error code" in job.run("--retry=verifier", expect=2)
    job.run("--retry=verifier_failed", env={"MENDED": "1"})
    assert [row["reward"] for row in job.table("rollouts")] == [1] * 24 and len(job.table("steps")) == 24
    assert sorted(map(str, job.table("rollouts", task_name="good"))) == sorted(map(str, good))
    assert pyarrow.dataset.dataset(job.output / "retried/rollouts").count_rows() == causes["verifier_failed"]


@pytest.mark.root
def test_a_full_or_read_only_output_stops_the_run_with_its_rows_intact(tmp_path):
    with small_disk(tmp_path / "disk", "100m") as remount:
        sections = {"collect": {"trajectories_per_task": 12}, "cluster": {"max_containers": 1}}
        job = JobRun(tmp_path / "disk", write_task(tmp_path / "t"), scripted(), **sections)
        job.start()
        wait_for(lambda: job.table("rollouts"))
        subprocess.run(
            f"while kill -0 {job.process.pid} && [ $((n += 1)) -lt 20 ]; do cat /dev/zero >>filler; sleep .1; done",
            shell=True,
            cwd=tmp_path / "disk",
            capture_output=True,
        )
        assert "No space left on device. Stored rows are intact" in job.finish(expect=1)
        kept = job.table("rollouts")
        assert 0 < len(kept) < 12 and job.leftovers() == []
        assert "is full" in cli("doctor", job.path, expect=1).stdout
        (tmp_path / "disk/filler").unlink()
        remount("ro")
        assert "Read-only file system" in job.run(expect=2)
        remount("rw")
        job.run("cluster.max_containers=4")
        assert len(rows := job.table("rollouts", status="ok")) == 12 and all(row in rows for row in kept)


@pytest.mark.root
def test_a_policy_that_keeps_the_scratch_disk_full_is_scored_and_another_filler_stops_the_run(tmp_path):
    with small_disk(tmp_path / "disk", "64m"):
        scratch = {"LLENVS_RAY_SCRATCH": str(tmp_path / "disk")}
        job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("cat /dev/zero >/filler"))
        job.run(env=scratch)
        assert [(row["error"], row["attempts"]) for row in job.table("rollouts")] == [(None, 1)]
        (tmp_path / "disk/filler").write_bytes(bytes(60 * 2**20))
        assert "disk is full. Stored rows" in job.run("collect.trajectories_per_task=3", expect=1, env=scratch)
        assert len(job.table("rollouts")) == 1


@pytest.mark.root
def test_podman_out_of_locks_stops_the_run_and_names_the_limit(tmp_path):
    """Its locks are in /dev/shm, so this Podman gets one of its own."""
    settings = f'[engine]\nnum_locks = 32\ntmp_dir = "{tmp_path}/run"\n'
    env = own_store(tmp_path) | {"CONTAINERS_CONF": str(write_files(tmp_path, {"own.conf": settings}) / "own.conf")}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted())
    subprocess.run(["tar", "-c", "-f", "image.tar", "own.conf"], cwd=tmp_path, check=True)  # No container will start.
    script = (
        f'mount -t tmpfs none /dev/shm; podman import -q "$0" {BASE}; '
        'while podman volume create; do :; done &>/dev/null; "$@"'
    )
    text = job.run(expect=1, env=env, prefix=["unshare", "--mount", "bash", "-c", script, tmp_path / "image.tar"])
    assert "raise `num_locks`" in text and job.table("rollouts") == []


@pytest.mark.root
def test_a_user_without_subordinate_ids_and_a_missing_runtime_are_named(tmp_path):
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted())
    nobody = ["unshare", "--user", "--map-user=nobody"]
    assert "no range in /etc/subuid" in cli("doctor", job.path, prefix=nobody, expect=1).stdout
    assert "no range in /etc/subuid" in cli("run", job.path, prefix=nobody, expect=1).stderr
    text = cli("run", job.path, "environment.params.environment_type=apptainer-hpc", env={"PATH": ""}, expect=1).stderr
    assert "Apptainer is not installed" in text and not job.output.exists()
