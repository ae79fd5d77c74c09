"""A policy that breaks or exhausts its container is scored, and no other rollout suffers."""

import pytest
from support.jobs import JobRun
from support.tasks import passes_if, write_task

pytestmark = pytest.mark.usefixtures("one_session")
CROWD = """python3 -c '
import contextlib, os
with contextlib.suppress(OSError):
    while True:
        os.posix_spawn("/usr/bin/sleep", ["sleep", "999"], {})'"""
FILL = "head -c 60M /dev/zero | tee /dev/shm/a >/dev/b"
HOARD = "for n in $(seq 100); do (head -c 1M /dev/zero | tr '\\0' x | { read -r kept; sleep 999; }) & done; sleep 3"


@pytest.mark.root
def test_cpu_and_memory_limits_bind(play, tmp_path):
    player = play(write_task(tmp_path / "t", environment="cpus = 0.5\nmemory_mb = 100"))
    assert player("cd /sys/fs/cgroup; cut -d ' ' -f 1 cpu.max cpu/cpu.cfs_quota_us 2>/dev/null") == "50000"
    assert player("python3 -c 'print(len(b\"x\" * 20 * 2**20))'") == "20971520"
    player("python3 -c 'b\"x\" * 300 * 2**20'")
    assert player.exit_code == 137
    assert player.step("SUBMIT").rewards.total == 1


def test_a_policy_that_deletes_its_terminal_scores_zero(play):
    result = play(text_exec_mode="tmux_session").step("rm /usr/bin/tmux")
    assert (result.terminated, result.rewards.total, result.info["stop_reason"]) == (True, 0, "container_destroyed")


@pytest.mark.root
def test_a_policy_that_takes_all_processes_scores_zero(play):
    """The job below does so in the other mode."""
    bystander, run = play(), play(text_exec_mode="tmux_session")
    result = run.step(CROWD)
    assert (result.terminated, result.rewards.total, result.info["stop_reason"]) == (True, 0, "container_destroyed")
    assert bystander("echo ok") == "ok"


@pytest.mark.root
@pytest.mark.parametrize("command", [HOARD, FILL], ids=["processes", "files"])
def test_a_policy_that_takes_all_memory_is_scored(play, tmp_path, mode, command):
    task = write_task(tmp_path / "t", passes_if("false"), environment="memory_mb = 24")
    run = play(task, text_exec_mode=mode, command_soft_timeout=20)
    result = run.step(command)
    result = result if result.done else run.step("SUBMIT")
    assert (result.terminated, result.info["reward"]) == (True, 0)


@pytest.mark.root
def test_in_a_job_a_destroyed_container_is_neither_retried_nor_an_error(tmp_path):
    solutions = {
        "crowd": CROWD,
        "vandal": "rm /usr/bin/bash",
        "glutton": "python3 -c 'b\"x\" * 2**31'",
        "calm": "sleep 2",
    }
    limits = {"glutton": "memory_mb = 100"}
    tasks = [write_task(tmp_path / n, solution=s, environment=limits.get(n, "")) for n, s in solutions.items()]
    job = JobRun(tmp_path, tasks, {"type": "oracle"})
    job.run()
    found = {row["task_name"]: (row["reward"], row["attempts"]) for row in job.table("rollouts")}
    assert found == {"crowd": (0, 1), "vandal": (0, 1), "glutton": (1, 1), "calm": (1, 1)}
    assert job.table("rollouts", task_name="crowd")[0]["stop_reason"] == "container_destroyed"
    assert job.leftovers() == []
