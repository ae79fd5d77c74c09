"""Which rollouts of a real job count in a value."""

from support.commands import command
from support.jobs import JobRun, scripted
from support.model_server import steps_taken
from support.restore_lab import SERVER
from support.tasks import passes_if, write_task
from support.waiting import wait_for

ASK = "cat </dev/tcp/127.0.0.1/7000"


def test_a_state_gets_its_true_value_or_none_and_an_unfaithful_one_costs_no_tokens(tmp_path, model_server):
    task = write_task(tmp_path / "t", passes_if(f"{ASK} | cmp - /token"))
    first = JobRun(tmp_path, task, scripted("date +%N >/stamp", f"{SERVER}\n{ASK} >/token"))
    first.run()

    def branched(name, expect, **branch):
        (tmp_path / name).mkdir()
        branch |= {"from": str(first.output), "rollouts_per_state": 2}
        (job := JobRun(tmp_path / name, task, model_server.policy, branch=branch)).run(expect=expect)
        return job, job.table("values")

    _, values = branched("auto", 0)
    assert [row["value"] for row in values] == [0, 0, 1]

    model_server.requests.clear()
    job, (start, stamped, serving) = branched("replay", 1, restore="replay")
    assert (start["value"], len(model_server.requests)) == (0, 2)
    for row, reason in ((stamped, "other files: /stamp"), (serving, "running: python3")):
        assert (row["value"], row["n"], row["n_unfaithful"], row["n_errors"]) == (None, 0, 2, 0)
        assert row["no_value_cause"] == "restore_unfaithful" and reason in row["no_value_reason"]
    refused = job.table("rollouts", error="restore_unfaithful")
    assert {(row["reward"], row["n_steps"], row["restore_method"]) for row in refused} == {(None, 0, "replay")}

    job.run("branch.count_unfaithful=true")
    assert [(row["n"], row["n_unfaithful"]) for row in job.table("values")] == [(2, 0), (2, 2), (2, 2)]


def test_a_branch_whose_context_is_full_at_its_start_is_no_sample(tmp_path, model_server):
    def respond(request):
        if "LONG" in str(request["messages"]):
            return 400, {"error": {"code": "context_length_exceeded", "message": "maximum context length is 9 tokens"}}
        return "SUBMIT"

    model_server.respond = respond
    task = write_task(tmp_path / "t", passes_if("[ ! -e /spoilt ]"))
    branch = {"rollouts_per_state": 2, "policy": model_server.policy, "actions": {"given": ["true"]}}
    job = JobRun(tmp_path, task, scripted("touch /spoilt; echo LONG"), branch=branch)
    job.run(expect=1)
    for table, column in (("values", "value"), ("q_values", "q")):
        assert [(row[column], row["no_value_cause"]) for row in job.table(table)] == [(1, None), (None, "never_acted")]
    assert [row["next_state_id"] for row in job.table("advantages")] == [None]


def test_a_collection_that_cannot_be_taken_up_faithfully_gets_no_reward_and_is_started_over(tmp_path, model_server):
    replies = ["date +%N >/stamp", "sleep 999"]
    model_server.respond = lambda request: replies[steps_taken(request)]
    branch = {"states": [0], "rollouts_per_state": 1, "restore": "replay", "policy": scripted()}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), model_server.policy, branch=branch)
    job.start()
    wait_for(lambda: len(job.table("states")) == 2 and job.table("rollouts"))
    job.process.terminate()
    job.finish(expect=130)

    replies[:] = "date +%N >/stamp", "true", "SUBMIT"
    assert "/stamp" in job.run(expect=1)
    (row,) = job.table("rollouts", kind="collect")
    assert (row["reward"], row["error"], row["resume_faithful"]) == (None, "restore_unfaithful", False)

    job.run("--retry-errors")
    assert [(row["reward"], row["resume_method"]) for row in job.table("rollouts")] == [(1, None)] * 2
    assert [state["step"] for state in job.table("states")] == [0, 1, 2]
    assert [step["action"] for step in job.table("steps", rollout_id=row["rollout_id"])] == replies
    assert [len(job.table(f"retried/{name}")) for name in ("states", "rollouts", "steps")] == [2, 2, 2]


def test_a_run_says_that_it_builds_and_fails_for_a_state_without_a_value_also_when_resumed(tmp_path):
    task = write_task(tmp_path / "t", passes_if("true"), dockerfile=f"RUN sleep 4 # {tmp_path}")
    branch = {"rollouts_per_state": 11, "restore": "replay", "states": [2]}
    job = JobRun(tmp_path, task, scripted("true", "date +%N >/stamp"), branch=branch | {"policy": scripted()})
    job.start()
    wait_for(
        lambda: (job.output / "status.json").exists() and "building the image of t" in command("status", job.output)
    )
    first = job.finish(expect=1)
    assert "building the image of t" in first and "Skipping" not in first
    for text in (first, job.run(expect=1)):
        assert "No value for 1 of 1 states (restore_unfaithful)" in text and "/stamp" in text
        assert "`branch.restore: auto`" in text and "--retry-errors" not in text
