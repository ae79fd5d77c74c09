"""`llenvs-ray import`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from imagined import imagined, turns
from model_server import steps_taken
from support import CLI, JobRun, passes_if, scripted, write_files, write_task

from e2e.test_exports import atif_files, command, exported
from e2e.test_terminus import keys, terminus, texts
from llenvs_ray import DatasetReader
from llenvs_ray.core.params import EnvironmentConfig
from llenvs_ray.core.records import Rollout, Turn
from llenvs_ray.dataset.imported import Import
from llenvs_ray.env.written_commands import NotReplayableError, written_command


def document(*steps, agent="other", **fields):
    numbered = [{"step_id": n, **step} for n, step in enumerate(steps, 1)]
    return json.dumps({"agent": {"name": agent, "version": "1"}, "steps": numbered, **fields})


def asked(text="Do the task.", **fields):
    return {"source": "user", "message": text, **fields}


def acted(name="bash", message="", told="ok", **arguments):
    calls = [{"tool_call_id": "c", "function_name": name, "arguments": arguments}] if name else None
    return {"source": "agent", "message": message, "tool_calls": calls, "observation": {"results": [{"content": told}]}}


def imported(folder, files, expect=0):
    write_files(folder / "in", files)
    said = command(
        "import", folder / "in", "--output", folder / "first", "--tasks", write_task(folder / "t"), expect=expect
    )
    return said, DatasetReader(folder / "first") if expect < 2 else None


def test_a_job_of_harbors_terminus_imports_and_its_branches_are_told_what_it_was_told(tmp_path, model_server):
    replies = [keys("cd /tmp; X=7\n"), "No form.", keys("echo $X >x\n", done=True), keys(done=True)]
    model_server.respond = lambda request: replies[steps_taken(request)]
    task = write_task(tmp_path / "t", passes_if("grep -q 7 /tmp/x"))
    agent = ["-a", "terminus-2", "-m", "openai/m", "--ak", f"api_base={model_server.url}"]
    options = [
        "--ak",
        "record_terminal_session=false",
        "--env",
        "llenvs_ray:PodmanEnvironment",
        "-o",
        tmp_path / "jobs",
    ]
    offline = {"HARBOR_TELEMETRY": "0", "LITELLM_OFFLINE_MODE": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    env = os.environ | offline | {"OPENAI_API_KEY": "sk-0123456789"}
    subprocess.run(
        [Path(CLI).with_name("harbor"), "run", "-p", task, *agent, *options], env=env, cwd=tmp_path, check=True
    )
    original = texts(model_server.requests[-1])
    assert "1 trajectories with 4 states" in command("import", *tmp_path.glob("jobs/*"), "--output", tmp_path / "first")
    model_server.requests.clear()
    job = JobRun(tmp_path, task, terminus(model_server), branch={"from": "first", "rollouts_per_state": 1})
    job.run()
    assert [(row["reward"], row["stop_reason"]) for row in job.table("rollouts", kind="collect")] == [(1, "submitted")]
    assert [(row["step"], row["value"]) for row in job.table("values")] == [(step, 1) for step in range(4)]
    assert all(row["restore_faithful"] for row in job.table("rollouts", kind="branch"))
    words = [text.split() for text in original[::2]]  # Harbor pads a screen with blank lines.
    same = [sent for sent in map(texts, model_server.requests) if [text.split() for text in sent[::2]] == words]
    assert same and [json.loads(same[0][n]) for n in (1, 5)] == [json.loads(replies[n]) for n in (0, 2)]
    (task / "instruction.md").write_text("Another.")
    assert "before that was edited" in command("import", tmp_path / "jobs", "--output", tmp_path / "again", expect=2)


def wrote(command, told="<returncode>0</returncode>"):
    return acted(None, f"Next.\n\n```bash\n{command}\n```", told)


def test_a_job_replays_each_import_once_and_leaves_out_one_that_gets_another_reward(tmp_path):
    random = "echo $RANDOM$RANDOM | tee /token"
    files = {
        "text.json": document(asked(), wrote(random), wrote("touch /a"), wrote("true"), extra={"reward": 1}),
        "cut.json": "\ufeff"
        + document(
            asked(), acted(command="touch /a; false"), acted(None, "Hm.", ""), acted("Edit"), acted(command="ls")
        ),
        "other.json": document(asked(), acted(command="true"), extra={"reward": 0.75}),
    }
    test = """[ -f /a ]; missing=$?
echo "{\\"reward\\": $((1 - missing)), \\"missing\\": $missing}" >/logs/verifier/reward.json"""
    task = write_task(tmp_path / "t", test)
    said = command("import", write_files(tmp_path / "in", files), "--output", tmp_path / "first", "--tasks", task)
    assert "only up to its state 2: step 4 calls 'Edit'" in said
    job = JobRun(tmp_path, task, scripted("cat /token"), branch={"from": "first", "rollouts_per_state": 1})
    left_out = "other.json: its recorded reward is 0.75, and its replay got 0"
    assert left_out in job.run()
    assert "other.json (its recorded reward is 0.75, and its replay got 0)" in command("status", job.output)

    (ended,) = job.table("rollouts", kind="collect")
    assert (ended["reward"], ended["stop_reason"], ended["n_steps"]) == (1, "agent_exited", 3)
    values = {(row["rollout_id"] == ended["rollout_id"], row["step"]): row["value"] for row in job.table("values")}
    assert values == {(True, 0): 0, (True, 1): 0, (True, 2): 1, (False, 0): 0, (False, 1): 1, (False, 2): 1}
    states = job.table("states")
    assert all(row["snapshot_id"] and row["fingerprint"] and row["restore_faithful"] for row in states)
    assert {row["state_id"] for row in states} < set(
        DatasetReader(tmp_path / "first").table("states")["state_id"].to_pylist()
    )
    token = job.table("steps", action=random)[0]["observation"]
    assert token.strip().isdigit() and len(job.table("steps", action="cat /token", observation=token)) == 2
    assert job.table("steps", action="Hm.")[0]["invalid_action"]

    again = job.run()
    assert left_out in again and "to replay" not in again and job.table("states") == states

    (folder := tmp_path / "third").mkdir()
    branch = {"from": str(job.output), "rollouts_per_state": 1, "states": [2], "trajectories": "failed"}
    other = JobRun(folder, task, scripted(), branch=branch)
    assert "to replay" not in other.run("environment.reward_key=missing")
    assert [row["reward"] for row in other.table("rollouts")] == [0, 0]
    assert exported(other.output, folder, "sft") == []


def test_a_replay_that_leaves_a_branched_state_no_time_is_refused_and_not_stored(tmp_path):
    imported(tmp_path, {"a.json": document(asked(), acted(command="sleep 0.3"), acted(command="true"))})
    job = JobRun(tmp_path, tmp_path / "t", scripted(), {"trajectory_timeout": 0.2}, branch={"from": "first"})
    assert "leaves it no time" in " ".join(job.run(expect=2).split()) and not job.table("states")
    assert "Stopped" in command("status", job.output)


@pytest.mark.parametrize(
    ("reply", "told", "ran"),
    [
        ("```bash\nls\n```\nIt prints:\n```text\na\n```", "a", "ls"),
        ("```sh\r\nls\r\n```", "", "ls"),
        ("Like ```bash\nx\n```, so\n```mswea_bash_command\nls\n```", "a", "ls"),
        ("<execute_bash>\nls\n</execute_bash>", "a", "ls"),
        ("```\nls\n```", '{"returncode": 0}', "ls"),
        ("```bash\ncat log\n```", "line 1: format error", "cat log"),
        ("```bash\na\n```\n```bash\nb\n```", "Please always provide EXACTLY ONE action, found 2.", None),
        ("```bash\na\n```", "Format error: no such block.", None),
        ("All done.", "", None),
    ],
)
def test_a_command_that_is_written_in_a_reply_is_found(reply, told, ran):
    assert written_command(reply, told, uses_tools=False) == ran


@pytest.mark.parametrize(
    ("reply", "uses_tools"),
    [
        ("RUN: ls", False),
        ("```bash\na\n```\n```bash\nb\n```", False),
        ("```bash\ncat >f <<E\n```\nx\n```\nE\n```", False),
        ("```bash\nls\n```", True),
    ],
)
def test_a_reply_that_was_answered_and_shows_no_single_command_is_never_taken_for_idle(reply, uses_tools):
    with pytest.raises(NotReplayableError):
        written_command(reply, "some output", uses_tools=uses_tools)


def test_a_users_message_is_the_output_of_a_step_that_has_none_and_otherwise_a_notice(tmp_path):
    bare = {"source": "agent", "message": "```bash\nls\n```"}
    _, reader = imported(tmp_path, {"a.json": document(asked(), bare, asked("a"), wrote("pwd", "/"), asked("Go on."))})
    steps = sorted(reader.table("steps").to_pylist(), key=lambda row: row["step"])
    assert [(s["action"], s["observation"], s["notice"]) for s in steps] == [("ls", "a", None), ("pwd", "/", "Go on.")]


def test_an_import_of_format_1_has_the_commands_in_its_replies_replayed():
    def decisions(reply):
        turn = Turn(reply, "<returncode>0</returncode>", None, invalid_action=True, imported=True)
        return Import([], [turn], None, file=None).decisions()

    assert [(each.action, each.complaint) for each in decisions("So.\n```bash\nls\n```")] == [("ls", None)]
    with pytest.raises(NotReplayableError, match="Import it again"):
        decisions("RUN: ls")


@pytest.mark.parametrize(
    ("recorded", "key", "replayed", "why"),
    [
        ({"a": 1, "b": 0}, "a", {"a": 1, "b": 1}, None),
        ({"a": 1, "b": 0}, "b", {"a": 1, "b": 1}, "its recorded reward is 0, and its replay got 1"),
        ({"reward": 1}, "b", {"reward": 0, "b": 1}, "its recorded reward is 1, and its replay got 0"),
        ({"reward": 1}, "b", {"a": 0, "b": 1}, None),
        (None, None, {"reward": 1}, None),
    ],
)
def test_a_replay_is_compared_with_the_record_under_one_reward_key(recorded, key, replayed, why):
    end = {"rewards": recorded and json.dumps(recorded), "reward": (recorded or {}).get("reward")}
    replay = Rollout(None, "submitted", reward=replayed[key or "reward"], rewards=replayed, turns=tuple(turns("a")))
    environment = EnvironmentConfig(name="set", reward_key=key)
    assert Import([None], turns("a"), end, "a.json").why_not_reproduced(replay, environment) == why


def test_an_export_comes_back_with_its_task_its_reward_and_its_prefix(tmp_path):
    with imagined(tmp_path, tasks=2) as author:
        author.branch(author.trajectory("r", turns("a", "b"), task=1)[1], 0, turns("x", "y"), reward=0.5)
    atif_files(tmp_path / "out", tmp_path / "atif")
    command("import", tmp_path / "atif/r-1-0.json", "--output", tmp_path / "back", "--tasks", tmp_path)
    (row,) = (reader := DatasetReader(tmp_path / "back")).table("rollouts").to_pylist()
    assert (row["task_name"], row["reward"]) == ("t1", 0.5)
    assert reader.conversation(row["rollout_id"]) == DatasetReader(tmp_path / "out").conversation("r-1-0")


def test_a_continuation_brings_its_new_context_and_repeats_no_action(tmp_path):
    copied = [asked("Prompt"), {"source": "agent", "message": "Questions"}, asked("Answers")]
    raw = acted(None, keys("b\n"))
    first = document(
        asked("Prompt"), acted("bash_command", keystrokes="a\n"), agent="terminus-2", continued_trajectory_ref="more"
    )
    more = document(*(step | {"is_copied_context": True} for step in copied), raw, agent="terminus-2")
    _, reader = imported(tmp_path, {"a.json": first, "more": more})
    steps = sorted(reader.table("steps").to_pylist(), key=lambda row: row["step"])
    assert [json.loads(step["action"])["commands"][0]["keystrokes"] for step in steps] == ["a\n", "b\n"]
    messages = reader.conversation(steps[0]["rollout_id"])
    assert [message["content"] for message in messages[2:]] == [
        "ok",
        "Prompt",
        "Questions",
        "Answers",
        raw["message"],
        "ok",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is not JSON"),
        (b"\xff\xfe\xfd", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ("[]", "is not ATIF"),
        (document(asked() | {"source": "robot"}), "steps.0.source"),
        (document(asked(), schema_version="ATIF-v9.0"), "schema_version"),
        (document(asked()), "has no action to replay"),
        (document(asked(), acted(None, "RUN: ls", "a")), "what it ran is not known"),
        (document(asked(), acted(None, "RUN: ls", "")), "has no action to replay"),
        (document(asked(), acted(None, "ls"), agent="terminus-2"), "what it ran is not known"),
        (document(asked(), acted(command="ls", workdir="/")), "the argument 'workdir'"),
        (document(asked(), acted(command="ls"), continued_trajectory_ref="bad.json"), "its own continuation"),
        (document(asked(), acted(command="ls"), extra={"task_name": "u"}), "the name 'u'"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_named_with_its_cause_and_stops_no_other(tmp_path, content, cause):
    said, _ = imported(tmp_path, {"bad.json": content}, expect=2)
    assert "bad.json" in said and cause in said and not (tmp_path / "first").exists()
    _, reader = imported(tmp_path, {"good.json": document(asked(), acted(command="echo \ud800 \u65e5"))}, expect=1)
    assert reader.table("steps")["action"].to_pylist() == ["echo ? \u65e5"]
