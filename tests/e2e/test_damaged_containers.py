"""A policy that breaks its container or its own grading is scored, and a broken task is not blamed on the policy."""

import os
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest
from support.host import first_processes
from support.jobs import JobRun, scripted
from support.model_server import steps_taken
from support.tasks import PASS, passes_if, write_task

from llenvs_ray import LlenvsError
from llenvs_ray.core.errors import StartError
from llenvs_ray.core.lru import LruCache
from llenvs_ray.env import controls, grader, trial
from llenvs_ray.runtimes.procfs import cgroup_of
from llenvs_ray.sandbox.sandbox import Sandbox

pytestmark = pytest.mark.usefixtures("one_session")
RUNS_THE_WORK = "echo testing; for file in /first.sh /work.sh; do [ -e $file ] && . $file; done; " + passes_if(
    "[ -e /solved ]"
)
NEEDS_THE_WORK = f"echo testing; [ -e /solved ] && {PASS}"
CRASH = "echo exit >/work.sh"
STEPS = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n'


@pytest.fixture
def controls_run(monkeypatch):
    """For each control that runs, whether it had the solution."""
    run, is_graded = [], controls._is_graded

    async def noted(prepared, number, *, solved):
        run.append(solved)
        return await is_graded(prepared, number, solved=solved)

    monkeypatch.setattr(controls, "_is_graded", noted)
    monkeypatch.setattr(controls, "_controls", LruCache(10))
    return run


def submit_after(player, *commands):
    for command in (*commands, "SUBMIT"):
        if (result := player.step(command)).done:
            return result.info["reward"], result.info["stop_reason"]
    return None


def test_a_policy_that_breaks_its_grading_scores_zero_and_the_control_runs_once(play, tmp_path, controls_run):
    task = write_task(tmp_path / "t", RUNS_THE_WORK, solution="touch /solved")
    assert submit_after(play(task), "touch /solved") == (1, "submitted") and controls_run == []
    for command in (CRASH, "echo 'kill -9 $$' >/work.sh", "echo 'echo {} >/logs/verifier/reward.json' >/work.sh"):
        assert submit_after(player := play(task), command) == (0, "grading_broken")
        assert player.result.terminated and player.result.info["verifier_output"].startswith("testing\n")
    assert controls_run == [False]


def test_the_solution_is_the_control_where_an_untouched_container_gets_no_reward(play, tmp_path, controls_run):
    task = write_task(tmp_path / "t", NEEDS_THE_WORK, solution="touch /solved")
    assert submit_after(play(task)) == (0, "grading_broken") and controls_run == [False, True]


def test_without_a_graded_control_the_blame_is_unclear(play, tmp_path, controls_run):
    task = write_task(tmp_path / "t", NEEDS_THE_WORK, solution="true")
    for _ in range(2):
        with pytest.raises(LlenvsError, match="neither reward") as caught:
            play(task)("SUBMIT")
        assert (caught.value.code, caught.value.blame, caught.value.output) == (
            "verifier_failed",
            "unclear",
            "testing\n",
        )
    assert controls_run == [False, True]


def test_a_control_that_cannot_start_gives_no_reward_and_is_tried_again(play, tmp_path, controls_run, monkeypatch):
    async def refuse(prepared):
        raise StartError("The runtime is away.")

    player = play(task := write_task(tmp_path / "t", RUNS_THE_WORK))
    with monkeypatch.context() as patch, pytest.raises(LlenvsError) as caught:
        patch.setattr(Sandbox, "start", refuse)
        submit_after(player, CRASH)
    assert (caught.value.code, caught.value.retry) == ("verifier_failed", False)
    assert submit_after(play(task), CRASH) == (0, "grading_broken")


def test_a_broken_grading_in_mid_episode_is_a_zero_that_the_policy_can_mend(play, tmp_path, monkeypatch):
    async def slow_control(prepared, number):
        clock.append(3600)
        return await controls.control_is_graded(prepared, number)

    clock = [0]
    monkeypatch.setattr(grader, "control_is_graded", slow_control)
    monkeypatch.setattr(trial, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(clock)))
    player = play(write_task(tmp_path / "t", RUNS_THE_WORK), continue_until_timeout=True, process_reward_steps=2)
    player(CRASH)
    assert "did not pass" in player("SUBMIT") and player.result.info["process_reward"] == 0
    turn = player.state.hidden.turns[-1]
    assert "neither reward" in turn.check.error and turn.seconds < 3600
    player("true")
    assert player.step("true").info["process_reward"] == 0
    assert submit_after(player, "rm /work.sh; touch /solved") == (1, "submitted")


def test_a_broken_grading_ends_a_task_of_steps_with_what_was_earned(play, tmp_path):
    files = {f"steps/{name}/instruction.md": "Go." for name in ("one", "two")}
    player = play(write_task(tmp_path / "t", RUNS_THE_WORK, toml=STEPS, files=files))
    assert submit_after(player, "touch /solved", "SUBMIT", CRASH) == (0.5, "grading_broken")


def test_an_artifact_that_the_policy_made_unreadable_scores_zero(play, tmp_path):
    toml = 'artifacts = ["/out"]\n[verifier]\nenvironment_mode = "separate"'
    files = {"tests/Dockerfile": "FROM localhost/llenvs-ray-base\nCOPY test.sh /tests/\n"}
    player = play(write_task(tmp_path / "t", toml=toml, files=files))
    assert submit_after(player, "mkdir /out; echo 'echo junk' >/usr/bin/tar") == (0, "grading_broken")
    assert "lacks an artifact" in player.result.info["verifier_output"]


@pytest.mark.parametrize("mode", [pytest.param("independent_exec", marks=pytest.mark.portable), "tmux_session"])
def test_a_policy_that_stops_every_process_scores_zero(play, mode):
    assert submit_after(play(text_exec_mode=mode), "kill -STOP -1") == (0, "container_destroyed")


def test_a_policy_that_stops_every_process_during_the_tests_does_not_wait_out_the_verifiers_timeout(play, tmp_path):
    player = play(write_task(tmp_path / "t", RUNS_THE_WORK, toml="[verifier]\ntimeout_sec = 9999"))
    assert submit_after(player, "echo 'bash -c \"kill -STOP -1\"' >/work.sh") == (0, "grading_broken")


def test_a_policy_that_makes_every_new_shell_hang_scores_zero(play):
    player = play(exec_timeout=9999)
    assert submit_after(player, "rm /etc/passwd; mkfifo /etc/passwd", "true") == (0, "container_destroyed")


def test_a_policy_that_lets_no_new_shell_start_scores_zero(play):
    command = "rm /etc/passwd; mkdir /etc/passwd; chmod -R 000 /usr/bin; kill -9 -1"
    assert submit_after(play(), command) == (0, "container_destroyed")


@pytest.mark.root
def test_a_command_that_keeps_its_container_crowded_scores_zero_without_waiting_for_its_timeout(play):
    """A fork bomb does that too, at a far higher cost. The limit on processes is lowered for the same reason."""
    before, player = first_processes(os.getpid()), play(exec_timeout=9999)
    (first,) = (pid for name, pid in first_processes(os.getpid()).items() if name not in before)
    (cgroup_of(first, "pids") / "pids.max").write_text("560")
    assert submit_after(player, "for n in {1..520}; do sleep 9999 & done; wait") == (0, "container_destroyed")


def test_a_stopped_tmux_is_woken(play):
    player = play(text_exec_mode="tmux_session")
    assert player("kill -STOP $PPID; echo on") == "on" and submit_after(player) == (1, "submitted")


@pytest.mark.root
def test_a_container_that_is_stopped_from_outside_is_not_the_policys_doing(play):
    before, player = first_processes(os.getpid()), play()
    (first,) = (pid for name, pid in first_processes(os.getpid()).items() if name not in before)
    os.kill(first, signal.SIGSTOP)
    subprocess.run(["nsenter", f"--target={first}", "--pid", "bash", "-c", "kill -STOP -1"], check=True)
    with pytest.raises(LlenvsError) as caught:
        player("true")
    assert caught.value.code == "container_lost"


DAMAGE = (
    "echo 'while :; do sleep 1; done' >/work.sh",
    "echo 'kill -9 $$' >/work.sh",
    "echo 'kill -STOP -1; exit' >/work.sh",
    "rm /usr/bin/tar",
    "rm /usr/bin/mkdir /usr/bin/chmod",
    "rm -rf /logs; touch /logs",
    "mkdir -p /tests/test.sh",
    "chmod -R 000 /usr/bin",
    "kill -STOP -1",
    "(sleep 0.05; kill -STOP -1) &>/dev/null &",
    "echo junk >/etc/passwd",
    "rm /usr/bin/bash",
)


def test_the_value_of_a_policy_that_damages_its_container_is_its_pass_rate(tmp_path, model_server):
    """The second state is damaged already: no shell starts in a copy of it, and its grading cannot work."""
    actions = [*DAMAGE, *["touch /solved"] * 4]
    model_server.respond = lambda request: "SUBMIT" if steps_taken(request) else actions.pop()
    task = write_task(tmp_path / "t", RUNS_THE_WORK, toml="[verifier]\ntimeout_sec = 10")
    branch = {"states": [0], "rollouts_per_state": len(actions), "policy": model_server.policy}
    collector = scripted("echo exit >/first.sh; rm /usr/bin/tar")
    job = JobRun(tmp_path, task, collector, branch=branch, cluster={"max_containers": 8})
    job.run()
    rollouts, (fresh,) = job.table("rollouts"), job.table("values")
    assert {(row["status"], row["attempts"]) for row in rollouts} == {("ok", 1)} and not actions
    assert {"grading_broken", "container_destroyed"} <= {row["stop_reason"] for row in rollouts}
    assert (fresh["n"], fresh["value"]) == (16, 0.25)

    job.output, solver = tmp_path / "damaged", "branch.policy={type: scripted, commands: [touch /solved]}"
    job.run("output=damaged", "branch.from=out", "branch.states=[1]", "branch.rollouts_per_state=2", solver)
    assert [(row["n"], row["value"]) for row in job.table("values")] == [(2, 0)]
