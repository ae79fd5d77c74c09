"""The parameters that shape an episode: budgets, extraction, extra rewards, verifiers and tmux."""

import json
import os
import time
from types import SimpleNamespace

import pytest
from support.files import write_files
from support.jobs import JobRun, scripted
from support.tasks import APT, passes_if, write_task

from llenvs_ray import LlenvsError, RewardType, Signal, TagBasedExtractor

pytestmark = pytest.mark.usefixtures("one_session")


def test_exec_only_counts_commands_and_not_thinking(play, mode):
    run = play(trajectory_timeout=2, text_exec_mode=mode)
    time.sleep(2.1)
    assert not run.step("true").truncated
    result = run.step("sleep 60")
    assert (result.truncated, result.info["stop_reason"], result.rewards.total) == (True, "trajectory_timeout", 1)
    assert "timed out" in result.next_state.observation.state.text


def test_wall_clock_counts_thinking_and_runs_nothing_late(play, tmp_path):
    task = write_task(tmp_path / "t", passes_if("[ -f /early ] && [ ! -f /late ]"), toml="[agent]\ntimeout_sec = 2")
    run = play(task, timeout_accounting="wall_clock")
    assert not run.step("touch /early").truncated
    time.sleep(2.1)
    result = run.step("touch /late")
    assert (result.truncated, result.info["stop_reason"], result.rewards.total) == (True, "trajectory_timeout", 1)


def test_no_budget_lifts_the_tasks_own_too(play, tmp_path):
    run = play(write_task(tmp_path / "t", toml="[agent]\ntimeout_sec = 0.1"), trajectory_timeout=None, exec_timeout=0.5)
    assert "timed out after 0.5 s" in run("sleep 60") and not run.result.done


def test_a_soft_timeout_escalates_and_keeps_the_shell(play):
    run = play(text_exec_mode="tmux_session", command_soft_timeout=0.5, exec_timeout=0.01)
    run("A=kept")
    run("""bash -c 'trap "echo INT >>/got" INT; trap "echo QUIT >>/got; exit" QUIT; while :; do read -t 1; done'""")
    assert run("echo $A $(cat /got)") == "kept INT QUIT"


@pytest.mark.parametrize("limit", [1, 20, 80, None])
def test_observations_are_capped_before_they_enter_the_history(play, limit):
    run = play(max_observation_chars=limit, exec_timeout=1)
    for command in ("seq 100000", "seq 100000; sleep 9"):
        text = run(command)
        assert len(text) <= limit if limit else "cut" not in text and "\n50000\n" in text
        assert run.state.observation.messages[-1]["content"] == text


def test_only_what_the_extractor_finds_is_run(play, tmp_path):
    run = play(write_task(tmp_path / "t", passes_if("[ ! -f /raw ]")), answer_extractor=TagBasedExtractor())
    reply = "Not <answer>this</answer>, but <answer>\necho hi\n</answer>."
    assert run(reply) == "hi" and not run.result.info["invalid_action_format"]
    assert "<answer>...</answer>" in run("touch /raw\nSUBMIT") and not run.result.done
    assert run.result.info["invalid_action_format"] and run.result.info["extraction_metadata"]["found"] is False
    assert [message["content"] for message in run.state.observation.messages[::2]] == [reply, "[invalid action]"]
    assert (run.state.hidden.trajectory, run.state.hidden.episode_step) == (("echo hi",), 2)
    assert run.step("<answer>SUBMIT</answer>").rewards.total == 1


@pytest.mark.parametrize(("text", "kept"), [("[bad]", "[bad]"), (None, "no command")])
def test_the_invalid_action_texts_can_be_set(play, text, kept):
    def extract(reply):
        return {"$": reply[1:], "n": None}[reply[0]]

    run = play(answer_extractor=extract, invalid_action_text=text, invalid_action_observation="Start with $.")
    assert run("no command") == "Start with $." and run.state.observation.messages[0]["content"] == kept
    with pytest.raises(LlenvsError, match=r"extractor .*extract failed"):
        run("?")
    assert run("$echo hi") == "hi"


class Brevity:
    def compute(self, state, action, next_state):
        assert next_state.hidden.episode_step == state.hidden.episode_step + 1
        return Signal(name="brevity", reward=-len(action.text), weight=0.01)


def test_signals_of_the_verifier_and_of_extra_rewards(play):
    def bonus(state, action, next_state):
        if next_state.metadata.is_terminal:
            return Signal(name="bonus", reward=next_state.metadata.info["reward"], reward_type=RewardType.OUTCOME)
        return None

    run = play(extra_rewards=(Brevity(), bonus))
    rewards = run.step("true").rewards
    assert [(s.name, s.reward_type, s.reward) for s in rewards.signals] == [
        ("harbor", "step", None),
        ("brevity", "step", -4),
    ]
    assert rewards.total == -0.04
    rewards = run.step("SUBMIT").rewards
    assert [signal.name for signal in rewards.by_type(RewardType.OUTCOME)] == ["harbor", "bonus"]
    assert (rewards.total, run.result.info["reward"]) == (1.94, 1)


@pytest.mark.parametrize("given", [0.5, Signal(name="n", reward=float("nan"))])
def test_a_broken_extra_reward_is_an_error_and_the_step_is_kept(play, given):
    run = play(extra_rewards=[lambda *_: given])
    with pytest.raises(LlenvsError, match="extra reward"):
        run("echo hi")
    assert run.env.state.observation.state.text == "hi"


HOOKS = """
from llenvs_ray import Signal

def length(state, action, next_state):
    if "boom" in state.observation.prompt:
        raise OSError("no judge")
    return Signal(name="length", reward=len(next_state.observation.messages))
"""


def test_a_job_takes_hooks_by_import_path(tmp_path):
    write_files(tmp_path, {"lib/hooks.py": HOOKS})
    tasks = [
        write_task(tmp_path / n, passes_if("[ -f /a ] && [ ! -f /b ]"), files={"instruction.md": n})
        for n in ("boom", "ok")
    ]
    params = {"extra_rewards": ["hooks:length"], "answer_extractor": "llenvs_ray:TagBasedExtractor"}
    branch = {"states": [2], "rollouts_per_state": 1, "restore": "replay", "policy": scripted()}
    job = JobRun(tmp_path, tasks, scripted("<answer>touch /a</answer>", "touch /b"), params, branch=branch)
    assert "Cannot load `extra_rewards` from hooks:length" in job.run(expect=2)
    job.run(expect=1, env={"PYTHONPATH": str(tmp_path / "lib")})
    found = {
        row["kind"]: (row["reward"], [(signal["step"], signal["reward"]) for signal in json.loads(row["signals"])])
        for row in job.table("rollouts", task_name="ok")
    }
    assert found == {"collect": (1, [(0, 2), (1, 4), (2, 6)]), "branch": (1, [(2, 6)])}
    failed = {(row["reward"], row["error"], row["rewards"]) for row in job.table("rollouts", task_name="boom")}
    assert failed == {(None, "hook_failed", '{"reward": 1.0}')}
    assert {(s["action"], s["reply"]) for s in job.table("steps", invalid_action=True)} == {
        ("[invalid action]", "touch /b")
    }


def test_a_branch_inherits_the_remaining_time_unless_it_asks_for_a_fresh_budget(tmp_path):
    branch = {"states": [1], "rollouts_per_state": 1, "restore": "replay", "policy": scripted("sleep 2")}
    params = {"trajectory_timeout": 3.5, "timeout_accounting": "wall_clock"}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("sleep 1", latency_sec=1), params, branch=branch)
    for fresh, ending in (("false", "trajectory_timeout"), ("true", "submitted")):
        job.output = tmp_path / fresh
        job.run(f"branch.fresh_budget={fresh}", f"output={job.output}")
        assert [row["stop_reason"] for row in job.table("rollouts", kind="branch")] == [ending]


def test_a_verifier_of_the_users_own_grades_on_our_runtime(play, tmp_path):
    class Counter:
        def __init__(self, task, environment):
            self.task, self.environment = task, environment

        async def verify(self):
            await self.environment.upload_file(self.task.paths.instruction_path, "/check/given")
            result = await self.environment.exec("cat given /answer | wc -l | tee count", cwd="/check")
            await self.environment.download_file("/check/count", tmp_path / "count")
            return SimpleNamespace(rewards={"reward": int(result.stdout) / 4})

    run = play(verify_factory=Counter)
    run("seq 2 >/answer")
    assert (run.step("SUBMIT").rewards.total, (tmp_path / "count").read_text()) == (0.75, "3\n")


def test_tmux_is_installed_once_into_an_image(play, tmp_path):
    dockerfile = f"{APT}\nRUN apt-get purge -y tmux && useradd -m ann # {os.urandom(4).hex()}\nUSER ann"
    task = write_task(tmp_path / "t", dockerfile=dockerfile)
    with pytest.raises(LlenvsError, match=r"no tmux.*tmux_bootstrap_if_missing"):
        play(task, text_exec_mode="tmux_session")
    runs = [play(task, text_exec_mode="tmux_session", tmux_bootstrap_if_missing=True) for _ in range(2)]
    first, second = (run("id -un; stat -c %y /var/lib/dpkg/status") for run in runs)
    assert first == second and first.startswith("ann\n")


def test_an_image_that_cannot_get_tmux_is_named(play, tmp_path):
    task = write_task(tmp_path / "bare", dockerfile="RUN rm /usr/bin/tmux /usr/bin/apt-get")
    with pytest.raises(LlenvsError, match=r"(?s)Cannot add tmux to the image of bare.*no package manager"):
        play(task, text_exec_mode="tmux_session", tmux_bootstrap_if_missing=True)
