"""The oracle on real containers, and the `openai` policy against a loopback server."""

import pytest
from model_server import steps_taken
from support import MODES, JobRun, passes_if, write_task

from llenvs_ray.core.config import OpenAIConfig, OracleConfig
from llenvs_ray.core.errors import ContextOverflowError, JobError, ModelError, TaskError
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.records import Turn
from llenvs_ray.policies.base import View
from llenvs_ray.policies.openai import command_in
from llenvs_ray.policies.registry import make_policy
from llenvs_ray.shell.syntax import split_commands
from llenvs_ray.tasks.task import load_task

KEY = "sk-secret-0123456789"


async def oracle_actions(folder, mode, noise=0, seed=0):
    policy, task, turns = make_policy(OracleConfig(type="oracle", noise=noise)), load_task(folder), []
    while not turns or turns[-1].action != "SUBMIT":
        decision = await policy.act(View(task, EnvParams(text_exec_mode=mode), turns, 0, seed + len(turns)))
        turns.append(Turn(decision.action, "", 0))
    return [turn.action for turn in turns[:-1]]


def test_a_script_splits_where_bash_would_prompt_again():
    commands = [
        "cat >f <<-'END' && echo ok\n\t# kept\n\n\tit's\n\tEND",
        "for x in a b; do\n  echo $x\ndone",
        "echo a \\\n  b",
        "true &&\nfalse",
        'echo "two\nlines" # it\'s',
        "f() {\n  :\n}",
    ]
    assert list(split_commands("#!/bin/bash\n" + "\n\n# note\n".join(commands) + "\n")) == commands


async def test_the_oracle_splits_only_where_shell_state_lasts(tmp_path):
    script = "\ufeff#!/bin/bash\r\ncd /tmp\r\n\r\ntouch a\r\n"
    task = write_task(tmp_path, files={"solution/solve.sh": script})
    assert await oracle_actions(task, "tmux_session") == ["cd /tmp", "touch a"]
    assert await oracle_actions(task, "independent_exec") == ["#!/bin/bash\ncd /tmp\n\ntouch a\n"]
    assert await oracle_actions(task, "tmux_session", noise=1) == [": skipped"] * 2


async def test_the_oracle_names_a_missing_solution(tmp_path):
    with pytest.raises(TaskError, match=r"solution/solve\.sh"):
        await oracle_actions(write_task(tmp_path), "tmux_session")


@pytest.mark.parametrize("mode", MODES)
async def test_a_solution_with_files_of_its_own_runs_and_stays_in_no_state(play, tmp_path, mode):
    task = write_task(
        tmp_path / "t",
        passes_if("[ \"$(cat /out)\" = '42 it'\\''s' ]"),
        solution='echo $(cat /solution/data/answer) "$WORD" >/out',
        toml='[solution]\nenv = {WORD = "it\'s"}',
        files={"solution/data/answer": "42"},
    )
    player = play(task, text_exec_mode=mode)
    (action,) = await oracle_actions(task, mode)
    player(action)
    assert "No such file" in player("ls /solution")
    assert player.step("SUBMIT").rewards.total == 1


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("  ls -la\n", "ls -la"),
        ("First:\n```bash\nls\n```\nor better\n```\npwd\n```\nDone.", "pwd"),
        ("<think>```bash\nrm x\n```</think>SUBMIT", "SUBMIT"),
        ("```bash\r\necho a\r\n```", "echo a"),
        ("```bash\ncat >R.md <<E\n```py\nx\n```\nE\n```", "cat >R.md <<E\n```py\nx\n```\nE"),
        ("````bash\necho '\n```\n'\n````", "echo '\n```\n'"),
    ],
)
def test_the_command_in_a_reply(reply, command):
    assert command_in(reply) == command


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ((401, {"error": {"message": f"Wrong key {KEY}"}}), JobError),
        ((404, {"error": {"message": "No such model"}}), JobError),
        ((500, {"error": {"message": "Out of memory"}}), ModelError),
        ((400, {"error": {"message": "Unknown parameter"}}), ModelError),
        ((200, {"choices": []}), ModelError),
        ((400, {"error": {"message": "This model's maximum context length is 4096 tokens"}}), ContextOverflowError),
    ],
)
async def test_each_failure_of_the_server_has_its_kind(tmp_path, model_server, monkeypatch, answer, kind):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model_server.respond = lambda _: answer
    view = View(load_task(write_task(tmp_path)), EnvParams(), [Turn("ls", "a", 0)], 0, 0)
    with pytest.raises(kind) as caught:
        await make_policy(OpenAIConfig(**model_server.policy)).act(view)
    assert KEY not in str(caught.value)


def test_a_model_collects_and_its_branches_inherit_the_conversation(tmp_path, model_server):
    replies = ["Let me look.\n```bash\necho one; env; touch /a; false\n```", "```bash\nSUBMIT\n```"]
    model_server.respond = lambda request: replies[steps_taken(request)]
    policy = model_server.policy | {"temperature": 0.5, "api_key_env": "MY_KEY"}
    task = write_task(tmp_path / "t", passes_if("[ -f /a ]"))
    job = JobRun(tmp_path, task, policy, branch={"states": [1], "rollouts_per_state": 3})
    text = job.run(env={"MY_KEY": KEY})

    first, *later = model_server.requests
    assert (first["path"], first["authorization"], first["temperature"]) == (
        "/v1/chat/completions",
        f"Bearer {KEY}",
        0.5,
    )
    assert [request["messages"] for request in later] == [later[0]["messages"]] * 4
    _, instruction, reply, observation = (message["content"] for message in later[0]["messages"])
    assert (instruction, reply) == ("Do the task.\n", replies[0])
    assert observation.startswith("one\n") and observation.endswith("[exit code: 1]") and KEY not in observation
    assert len({request["seed"] for request in model_server.requests}) == 5
    assert [(value["step"], value["value"]) for value in job.table("values")] == [(1, 1)]
    assert job.table("steps")[0]["reply"] == replies[0]
    assert KEY not in text and not any(KEY.encode() in content for content in job.files().values())

    seeds = {request["seed"] for request in model_server.requests}
    job.run(f"output={tmp_path / 'again'}", env={"MY_KEY": KEY})
    assert {request["seed"] for request in model_server.requests} == seeds


def test_an_overflow_is_graded_and_a_failing_server_is_an_error(tmp_path, model_server):
    def respond(request):
        if "flaky" in request["messages"][1]["content"]:
            return 500, {}
        return (400, {"error": {"code": "context_length_exceeded"}}) if steps_taken(request) else "true"

    model_server.respond = respond
    tasks = [write_task(tmp_path / name, files={"instruction.md": name}) for name in ("flaky", "long")]
    job = JobRun(tmp_path, tasks, model_server.policy)
    job.run(expect=1)
    columns = ("reward", "stop_reason", "error", "attempts")
    assert {row["task_name"]: [row[name] for name in columns] for row in job.table("rollouts")} == {
        "flaky": [None, "error", "model_failed", 3],
        "long": [1, "context_overflow", None, 1],
    }


def test_a_wrong_model_name_stops_the_job_and_can_be_corrected(tmp_path, model_server):
    model_server.respond = lambda r: "SUBMIT" if r["model"] == "right" else (404, {"error": {"message": "No m"}})
    job = JobRun(tmp_path, write_task(tmp_path / "t"), model_server.policy)
    assert "Check `model`" in job.run(expect=2)
    assert job.table("rollouts") == []
    job.run("policy.model=right")
    assert len(job.table("rollouts")) == len(job.table("states")) == 1
