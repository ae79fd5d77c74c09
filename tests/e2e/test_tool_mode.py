"""Tool mode, on real containers."""

import json

import pytest
from support.jobs import JobRun, scripted
from support.player import SILENT, calls, tool
from support.tasks import passes_if, write_task

from llenvs_ray import Action, LlenvsError, ToolCall

pytestmark = pytest.mark.usefixtures("one_session")


def test_a_wrong_call_gets_an_error_observation_and_the_container_stays_usable(play, tmp_path):
    task = write_task(tmp_path / "t", dockerfile="RUN useradd -m ann; mkfifo /fifo\nUSER ann")
    run = play(task, tool_mode=True, max_steps=100)
    run(tool("execute_command", command="truncate -s 1G /tmp/huge"))
    for action, status, words in [
        (tool("delete_file", path="/a"), "invalid", "no tool 'delete_file'"),
        (tool("execute_command"), "invalid", "command: Field required"),
        (tool("execute_command", command=["ls"]), "invalid", "command: Input should be a valid string"),
        (tool("execute_command", command="ls", timeout=True), "invalid", "timeout"),
        (tool("execute_command", command="ls", timeout=0), "invalid", "timeout"),
        (tool("read_file", path="/a", lines=3), "invalid", "lines"),
        (tool("read_file", path="a\0b"), "invalid", "NUL"),
        (tool("submit", answer="42"), "invalid", "answer"),
        (calls(("read_file", '{"path": "/a"')), "invalid", "arguments"),
        (tool("write_file", path="/tmp/a", content="x" * 5_000_000), "invalid", "bytes at most"),
        (tool("read_file", path="/nowhere"), "error", "No such file"),
        (tool("read_file", path="/etc/shadow"), "error", "Permission denied"),
        (tool("read_file", path="/dev/zero"), "error", "not a regular file"),
        (tool("read_file", path="/tmp/huge"), "error", "1073741824 bytes"),
        (tool("write_file", path="/fifo", content=""), "error", "not a regular file"),
        (tool("write_file", path="/etc/new", content=""), "error", "Permission denied"),
        (tool("execute_command", command="sleep 60", timeout=1), "error", "timed out after 1 s"),
        (tool("execute_command", command="echo ran", cwd="/nowhere"), "success", "No such file"),
    ]:
        text = run(action)
        assert words in text and "ran" not in text and not run.result.done
        assert [result.status for result in run.state.observation.tool_results] == [status], text
    assert "no tool call" in run(Action(text="ls"))
    with pytest.raises(LlenvsError, match="JSON"):
        run(tool("read_file", path=b"/a"))
    run(tool("write_file", path="/tmp/big", content="x" * 4 * 2**20))
    assert run(tool("execute_command", command="stat -c '%U %s' /tmp/big")) == "ann 4194304"


def test_several_calls_run_in_order_up_to_a_submit(play, tmp_path):
    run = play(write_task(tmp_path / "t", passes_if("[ -f /a ]")), tool_mode=True, max_observation_chars=300)
    text = run(calls(*[("execute_command", {"command": command}) for command in ("seq 1000", "seq 2000", "false")]))
    outputs = [result.output for result in run.state.observation.tool_results]
    assert [output.split()[-1] for output in outputs] == ["1000", "2000", "1]"] and run.exit_code == 1
    assert all(len(shown) <= 300 and "cut" in shown for shown in (text, *outputs[:2]))
    result = run.step(
        calls(("write_file", {"path": "/a", "content": ""}), ("submit", {}), ("execute_command", {"command": "rm /a"}))
    )
    assert (result.terminated, result.rewards.total) == (True, 1)
    said, *answers = run.state.observation.messages[4:]
    assert [call["function"]["name"] for call in said["tool_calls"]] == ["write_file", "submit", "execute_command"]
    assert [(m["role"], m["tool_call_id"]) for m in answers] == [("tool", "c0"), ("tool", "c1"), ("tool", "c2")]
    assert "Not run" in answers[2]["content"]


def test_the_monitoring_rewards_weigh_nothing(play):
    run, listing = play(tool_mode=True), ("execute_command", {"command": "true"})

    def shares(action):
        rewards = run.step(action).rewards
        assert rewards.total == 0 and rewards.by_name("harbor").reward is None
        return [rewards.by_name(name).reward for name in ("tool_validity", "tool_efficiency")]

    assert shares(calls(listing)) == [1, 1]
    assert shares(calls(listing, ("nosuch", {}))) == [0.5, 0.5]
    assert shares(Action(text="Thinking.")) == [0, 0]
    assert run(Action(tool_calls=(ToolCall("c", *listing),))) == SILENT


@pytest.mark.parametrize(("method", "n"), [("replay", 2), ("auto", 1)])
def test_a_job_saves_branches_and_resumes_tool_states(tmp_path, method, n):
    task = write_task(tmp_path / "t", passes_if("[ $(cat /a) = xy ]"), solution="printf y >>/a")
    policy = scripted({"name": "write_file", "arguments": {"path": "/a", "content": "x"}}, {"name": "nosuch"}, "false")
    branch = {"rollouts_per_state": 1, "restore": method, "policy": scripted("printf y >>/a")}
    job = JobRun(tmp_path, task, policy, {"tool_mode": True}, branch=branch)
    for budget in range(1, n + 1):
        job.run(f"branch.rollouts_per_state={budget}")
    assert [(value["value"], value["n"]) for value in job.table("values")] == [(0, n), (1, n), (1, n), (1, n)]
    (collected,) = job.table("rollouts", kind="collect")
    steps = job.table("steps", rollout_id=collected["rollout_id"])
    assert [json.loads(step["action"])[0]["name"] for step in steps] == [
        "write_file",
        "nosuch",
        "execute_command",
        "submit",
    ]
    assert [s["reward"] for s in json.loads(collected["signals"]) if s["name"] == "tool_validity"] == [1, 0, 1, 1]
