"""What can be done with a dataset once it is written: branch it again, move it, prune it, validate it, visit it."""

import json
import os
import pty
import shutil
import subprocess

import pytest
from support.host import podman
from support.jobs import JobRun, cli, scripted
from support.paths import CLI
from support.tasks import passes_if, write_task
from support.tools import tools_with_criu

TMUX = {"text_exec_mode": "tmux_session"}
STEPS = ("echo a >/a; cd /etc; A=kept", "date +%N | tee /random", "sleep 999 & sleep .1")


def ways(job):
    steps = {state["state_id"]: state["step"] for state in job.table("states")}
    rows = job.table("rollouts", kind="branch")
    return sorted({(steps[row["state_id"]], row["restore_method"], row["restore_faithful"]) for row in rows})


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Its image is another one each time that it is built."""
    folder = tmp_path_factory.mktemp("first")
    dockerfile = f"RUN date +%N >/built # {os.urandom(8).hex()}"
    task = write_task(folder / "t", passes_if("[ -f /a -a -f /b ]"), dockerfile=dockerfile)
    branch = {"rollouts_per_state": 1, "policy": scripted()}
    job = JobRun(folder, task, scripted(*STEPS), TMUX, branch=branch, snapshots={"with_images": True})
    job.run()
    job.task = task
    return job


def test_states_carry_their_risks(first):
    risks = [(row["fs_restore_risk_now"], row["fs_restore_risk_reasons"]) for row in first.table("states")]
    assert risks == [(False, [])] * 3 + [(True, ["extra_processes:sleep"])]


def test_a_copy_on_a_machine_without_the_image_is_branched_with_another_policy(first, tmp_path):
    moved, task = shutil.copytree(first.output, tmp_path / "moved"), shutil.copytree(first.task, tmp_path / "t")
    before = sorted(moved.rglob("*"))
    podman("rmi", "--force", json.loads(first.table("states")[0]["fingerprint"])["image_id"])
    branch = {"from": "moved", "rollouts_per_state": 1, "states": [0, 2]}
    job = JobRun(tmp_path, task, scripted("cat /random; touch /b"), TMUX, branch=branch)
    job.run()
    assert ways(job) == [(0, "snapshot_fs", True), (2, "snapshot_fs", True)]
    assert [row["value"] for row in job.table("values")] == [0, 1] and sorted(moved.rglob("*")) == before
    (collected,) = job.table("rollouts", kind="collect")
    steps = job.table("steps", rollout_id=collected["rollout_id"])
    assert steps == first.table("steps", rollout_id=collected["rollout_id"]) and len(steps) == 4
    assert job.table("steps", step=2, action="cat /random; touch /b")[0]["observation"] == steps[1]["observation"]

    shutil.rmtree(moved)
    job.run("branch.rollouts_per_state=2")
    assert [row["n"] for row in job.table("values")] == [2, 2] and len(job.table("states")) == 4


def test_unfaithful_replays_are_left_out_unless_the_job_counts_them(first, tmp_path):
    branch = {"from": str(first.output), "rollouts_per_state": 1, "states": [1, 2], "restore": "replay"}
    job = JobRun(tmp_path, first.task, scripted("touch /b"), TMUX, branch=branch)
    assert "/random" in job.run(expect=1)
    assert ways(job) == [(1, "replay", True), (2, "replay", False)]
    assert [(row["n"], row["n_unfaithful"], row["value"]) for row in job.table("values")] == [(1, 0, 1), (0, 1, None)]
    job.run("branch.count_unfaithful=true")
    assert [(row["n"], row["n_unfaithful"], row["value"]) for row in job.table("values")] == [(1, 0, 1), (1, 1, 1)]


def test_a_source_that_does_not_fit_is_refused_and_nothing_is_written(first, tmp_path):
    edited = shutil.copytree(first.task, tmp_path / "t")
    (edited / "instruction.md").write_text("Another task.")
    job = JobRun(tmp_path, first.task, scripted(), TMUX, branch={"from": str(first.output)})
    for override, cause in [
        (f"environment.params.dataset_path={edited}", "task t was edited"),
        ("environment.params.text_exec_mode=independent_exec", "played in tmux_session"),
        ("environment.params.max_steps=3", "state at step 3"),
        ("branch.from=nowhere", "holds no dataset"),
    ]:
        assert cause in job.run(override, expect=2) and not job.output.exists()
    state_id = first.table("states")[1]["state_id"]
    refusal = cli("shell", first.output, state_id, f"environment.params.dataset_path={edited}", expect=2)
    assert "Task t was edited" in refusal.stderr


def test_validate_rates_each_state_under_each_method(first):
    done = cli("validate", first.output, "--json", "--only=restores")
    (report,) = json.loads(done.stdout)["restores"]
    found = [[state[m]["rating"] for m in ("replay", "snapshot_fs", "snapshot_exact")] for state in report["states"]]
    assert found == [["safe", "safe", "safe"]] * 2 + [["unsafe", "safe", "safe"], ["unsafe", "unsafe", "safe"]]
    assert report["needs_exact"] and [state["needs_exact"] for state in report["states"]] == [False] * 3 + [True]


@pytest.mark.portable
def test_validate_plays_a_job_that_has_not_run_and_keeps_nothing(tmp_path):
    write_task(tmp_path / "tasks/server", solution="sleep 99 & sleep .1")
    write_task(tmp_path / "tasks/broken", files={"task.toml": "["})
    job = JobRun(tmp_path, tmp_path / "tasks", {"type": "oracle"})
    text = job.run("--trials=1", "--only=restores", command="validate", expect=1)
    assert "Tasks that need exact snapshots: server\n" in text and "running: sleep" in text and "not valid TOML" in text
    assert "gvisor" not in text and not job.output.exists()
    text = job.run(
        "--trials=1", "--only=restores", command="validate", expect=1, env=tools_with_criu(tmp_path, "false")
    )
    assert 'runtimes: {"gvisor": ["server"]}' in text


def test_a_shell_opens_in_a_copy_of_a_state(first):
    before, state_id = first.files(), first.table("states")[3]["state_id"]
    done = cli("shell", first.output, state_id[:8], typed='echo "$A $PWD $(pgrep -c sleep)"; rm /a; exit 7\n', expect=7)
    assert done.stdout == "kept /etc 1\n" and "Step 3 of t, by snapshot_" in done.stderr
    ours, theirs = pty.openpty()
    with subprocess.Popen([CLI, "shell", first.output, state_id], stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        os.close(theirs)
        shown = b""
        while b"/etc# " not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, b"[ -t 0 ] && [ -f /a ] && exit 5\n")
    os.close(ours)
    assert shell.returncode == 5 and first.files() == before
    assert "0 states have an id" in cli("shell", first.output, "zz", expect=2).stderr


def test_a_quota_holds_many_trajectories_when_only_needed_snapshots_are_kept(tmp_path):
    sections = {
        "collect": {"trajectories_per_task": 4},
        "branch": {"rollouts_per_state": 1, "states": [1], "policy": scripted("sleep 1")},
        "snapshots": {"quota_gb": 0.025, "keep": "needed", "cache_gb": 0},
        "cluster": {"max_containers": 1},
    }
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("head -c 10M /dev/urandom >/f"), **sections)
    job.run()
    assert ways(job) == [(1, "snapshot_fs", True)] and len(job.table("rollouts", kind="branch")) == 4
    assert list((job.output / "snapshots").iterdir()) == []


def test_a_branch_from_step_0_is_a_fresh_run_of_a_noisy_policy(tmp_path):
    """Each of 8 commands is worth an eighth, and is played with probability one half."""
    solution = "\n".join(f"touch /tmp/{number}.done" for number in range(8))
    test = "ls /tmp/*.done | wc -l | awk '{print $1 / 8}' >/logs/verifier/reward.txt"
    sections = {"collect": {"trajectories_per_task": 3}, "branch": {"states": [0], "rollouts_per_state": 1}}
    task = write_task(tmp_path / "t", test, solution=solution)
    job = JobRun(tmp_path, task, {"type": "oracle", "noise": 0.5}, TMUX, **sections)
    job.run()
    draws = set()
    for row in job.table("rollouts"):
        *actions, _ = (step["action"] for step in job.table("steps", rollout_id=row["rollout_id"]))
        played = [action == command for action, command in zip(actions, solution.split("\n"), strict=True)]
        assert row["reward"] == sum(played) / 8 == 1 - actions.count(": skipped") / 8
        draws.add(tuple(played))
    assert len(draws) > 3, "the branches repeat the draws of their trajectories"
    rewards = {row["state_id"]: row["reward"] for row in job.table("rollouts", kind="branch")}
    assert {row["state_id"]: row["value"] for row in job.table("values")} == rewards and len(rewards) == 3
