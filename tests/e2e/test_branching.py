"""Forced actions, searches and adaptive budgets, in real jobs."""

import json

from support.commands import atif_files, exported
from support.jobs import JobRun, scripted
from support.model_server import steps_taken
from support.tasks import passes_if, write_task
from support.terminus import keys, terminus, texts

from llenvs_ray import DatasetReader


def fenced(command):
    return f"```bash\n{command}\n```"


def test_each_forced_action_gets_a_q_value_and_a_raised_budget_repeats_the_sampled_one(tmp_path, model_server):
    def respond(request):
        return "SUBMIT" if steps_taken(request) else f"Thinking.\n```bash\ntouch /good # {request['seed']}\n```"

    model_server.respond = respond
    actions = {"taken": True, "given": ["touch /good; echo $HOME"], "sampled": 1}
    branch = {"states": [0], "rollouts_per_state": 2, "actions": actions, "policy": model_server.policy}
    job = JobRun(tmp_path, write_task(tmp_path / "t", passes_if("[ -f /good ]")), scripted("touch /bad"), branch=branch)
    job.run()
    assert not any(row["better_than"] for row in job.table("q_values"))
    job.run("branch.rollouts_per_state=4")
    given, sampled, taken = job.table("q_values")
    assert [(row["q"], row["n"], row["advantage"]) for row in (given, sampled, taken)] == [
        (1, 4, 0),
        (1, 4, 0),
        (0, 4, -1),
    ]
    assert (given["better_than"], taken["better_than"], taken["action"]) == (["taken"], [], "touch /bad")
    assert taken["advantage_ci_high"] < 0 and [row["n"] for row in job.table("values")] == [4]
    rollouts = sorted(job.table("rollouts", arm="sampled-0"), key=lambda row: row["rollout_index"])
    firsts = [job.table("steps", rollout_id=row["rollout_id"])[0] for row in rollouts]
    assert [(step["action"], step["forced"]) for step in firsts] == [(sampled["action"], n > 0) for n in range(4)]
    pairs = exported(job.output, tmp_path, "trl-preference")
    assert sorted(pair["chosen"][0]["content"] for pair in pairs) == sorted(
        [fenced(given["action"]), firsts[0]["reply"]]
    )
    assert all(pair["rejected"] == [{"role": "assistant", "content": fenced("touch /bad")}] for pair in pairs)
    assert all(pair["prompt"] == model_server.requests[-1]["messages"][:2] for pair in pairs)


def test_terminus_repeats_its_last_action_and_the_reader_gives_what_the_model_was_sent(tmp_path, model_server):
    replies = [keys("touch /a\n", seconds=0.2), keys(done=True), keys(done=True)]
    model_server.respond = lambda request: replies[steps_taken(request)]
    branch = {"rollouts_per_state": 1, "actions": {"taken": True}}
    job = JobRun(tmp_path, write_task(tmp_path / "t", passes_if("[ -f /a ]")), terminus(model_server), branch=branch)
    job.run()
    assert [(row["step"], row["q"]) for row in job.table("q_values")] == [(0, 1), (1, 1), (2, 1)]
    sent, reader = [texts(request) for request in model_server.requests], DatasetReader(job.output)
    for row in job.table("rollouts"):
        assert row["first_step"] + row["n_steps"] == 3
        assert [message["content"] for message in reader.conversation(row["rollout_id"])][:5] in sent
    assert len(atif_files(job.output, tmp_path / "atif")) == 7


def test_tool_calls_are_forced_and_exported_with_their_tools(tmp_path):
    write = {"name": "write_file", "arguments": {"path": "/good", "content": "x"}}
    branch = {"states": [0], "rollouts_per_state": 1, "actions": {"given": [write, "ls"]}}
    task = write_task(tmp_path / "t", passes_if("[ -f /good ]"))
    job = JobRun(tmp_path, task, scripted(), {"tool_mode": True}, branch=branch)
    job.run()
    assert [row["q"] for row in job.table("q_values")] == [1, 0]
    (row,) = exported(job.output, tmp_path, "sft")
    messages = list(map(json.loads, row["messages"]))
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
    assert messages[1]["tool_calls"][0]["function"] == write
    assert row["message_mask"] == [False, False, False, True] and len(json.loads(row["tools"])) == 4
    assert len(atif_files(job.output, tmp_path / "atif")) == 4


def test_an_adaptive_job_stops_early_and_says_why(tmp_path):
    job = JobRun(
        tmp_path, write_task(tmp_path / "t"), scripted(), branch={"rollouts_per_state": 99, "target_width": 0.6}
    )
    job.run()
    (row,) = job.table("values")
    assert (row["n"], row["stopping_rule"], row["target_width"], row["stopped_by"]) == (8, "adaptive", 0.6, "width")
    assert "`branch.target_width` was 0.6" in job.run("branch.target_width=0.1", expect=2)
    job.run("branch.discount=0.9")
    assert len(job.table("rollouts")) == 9 and job.table("advantages")[0]["discount"] == 0.9
