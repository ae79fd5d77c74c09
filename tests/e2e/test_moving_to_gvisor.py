"""`auto` starts a task over under gVisor when its own runtime refuses a dump that a value needs."""

import json
from collections import Counter

import pytest
from support.atif import acted, asked, document, imported
from support.commands import command
from support.jobs import JobRun, cli, scripted
from support.model_server import steps_taken
from support.refused_dumps import IS_GVISOR, REFUSED
from support.tasks import passes_if, write_task


@pytest.mark.portable
def test_one_refusal_moves_the_whole_task_and_every_later_command_follows(tmp_path, model_server):
    """The second trajectory of `db` meets the refusal, once the first and its branches are stored."""
    tasks = [
        write_task(tmp_path / "db", passes_if(IS_GVISOR), files={"instruction.md": "Serve."}),
        write_task(tmp_path / "plain", passes_if(f"! {IS_GVISOR}")),
    ]

    def respond(request):
        is_refused = is_second_run and "Serve." in str(request["messages"])
        return "SUBMIT" if steps_taken(request) else REFUSED if is_refused else "true"

    model_server.respond, is_second_run = respond, False
    job = JobRun(tmp_path, tasks, model_server.policy, branch={"rollouts_per_state": 1, "policy": scripted()})
    job.run()
    before, tokens = job.table("rollouts"), json.loads((job.output / "usage.json").read_text())["total_tokens"]
    is_second_run = True
    text = job.run("collect.trajectories_per_task=2")
    assert "Moving db to gVisor" in text and "Moved to gVisor: db" in text and "SQLite" in text

    rollouts, status = job.table("rollouts"), json.loads(command("status", job.output, "--json"))
    assert Counter((row["task_name"], row["restore_method"], row["reward"]) for row in rollouts) == {
        ("db", None, 1): 2,
        ("db", "snapshot_exact", 1): 4,
        ("plain", None, 1): 2,
        ("plain", "snapshot_fs", 1): 4,
    }
    assert [row in rollouts for row in before] == [row["task_name"] == "plain" for row in before]
    assert {row["rollout_id"] for row in before if row["kind"] == "collect"} < {row["rollout_id"] for row in rollouts}
    assert len(job.table("steps")) == sum(row["n_steps"] for row in rollouts)
    assert [row["value"] for row in job.table("values")] == [1] * len(job.table("states")) == [1] * 8
    assert (status["stored"], status["known"], status["moved_to_gvisor"][0]["task_name"]) == (12, 12, "db")
    assert status["tokens"] >= tokens / 2 + sum(
        (r["prompt_tokens"] or 0) + (r["completion_tokens"] or 0) for r in rollouts
    )
    named = {row["snapshot_id"] for row in job.table("states")}
    for row in job.table("retried/states"):
        assert (job.output / f"snapshots/{row['snapshot_id']}.json").exists() == (row["snapshot_id"] in named)

    state_id = job.table("states", task_name="db", step=1)[0]["state_id"]
    assert "exact, faithful" in cli("shell", job.output, state_id, typed=f"pgrep python3 && {IS_GVISOR}\n").stderr
    (tmp_path / "later").mkdir()
    later = JobRun(
        tmp_path / "later",
        tasks[:1],
        scripted(),
        branch={"from": str(job.output), "states": [1], "rollouts_per_state": 1},
    )
    for count in (1, 2):
        later.run(f"branch.rollouts_per_state={count}")
        assert [(row["value"], row["n"]) for row in later.table("values")] == [(1, count)] * 2
    assert job.leftovers() == []


@pytest.mark.portable
def test_a_task_stays_if_its_runtime_is_named_or_gvisor_cannot_run_it(tmp_path):
    tasks = [write_task(tmp_path / "named"), write_task(tmp_path / "online", dockerfile="", files={"task.toml": ""})]
    branch = {"rollouts_per_state": 1, "policy": scripted()}
    job = JobRun(tmp_path, tasks, scripted(REFUSED), {"share_host_network": True}, branch=branch)
    text = job.run("environment.runtimes={podman: named}", expect=1)
    assert "online gets no exact snapshot" in text and "Remove `share_host_network`" in text
    assert "Moving" not in text and "llenvs-ray setup" in text
    assert [(row["step"], row["value"]) for row in job.table("values")] == [(0, 1), (0, 1), (1, None), (1, None)]


def test_imported_trajectories_are_replayed_again_under_gvisor(tmp_path):
    imported(tmp_path, {"a.json": document(asked(), acted(command=REFUSED), acted(command="true"))})
    job = JobRun(tmp_path, tmp_path / "t", scripted(), branch={"from": "first", "rollouts_per_state": 1})
    assert "Moving t to gVisor" in job.run()
    assert [(row["restore_method"], row["reward"]) for row in job.table("rollouts", kind="branch")] == [
        ("snapshot_exact", 1)
    ] * len(job.table("states"))
    assert [row["value"] for row in job.table("values", step=1)] == [1]
