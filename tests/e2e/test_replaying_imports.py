"""A job replays imported trajectories, and branches from their states."""

import json
import os
import subprocess
from pathlib import Path

from support.atif import acted, asked, document, imported
from support.commands import command, exported
from support.files import write_files
from support.jobs import JobRun, scripted
from support.model_server import steps_taken
from support.paths import CLI
from support.tasks import passes_if, write_task
from support.terminus import keys, terminus, texts

from llenvs_ray import DatasetReader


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
    assert "before that task was edited" in command(
        "import", tmp_path / "jobs", "--output", tmp_path / "again", expect=2
    )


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
