"""Jobs whose policy is a model on a loopback server."""

import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
from support.jobs import JobRun, cli
from support.model_server import ModelServer, calling, completion, error, steps_taken, unused_port
from support.tasks import passes_if, write_task

from llenvs_ray.core.ids import derive_seed

KEY = "sk-secret-0123456789"
SEARCH = "grep -rlsa 'sk-secre[t]' /proc/[0-9]*/{environ,cmdline} /{etc,run,tmp,root,logs,dev/shm} /.[a-z]*"
PLAIN = [
    f"Let me look.\n```bash\ncat >/a <<'E'\n```\n</think>\nE\necho one; {SEARCH}; false\n```\n```text\nrm /a\n```",
    "```bash\nSUBMIT\n```",
]
WITH_TOKENS = ["echo é", "<think>Hm.</think>echo b", "echo c", "SUBMIT"]
SHAPES = {"v": "vllm", "s": "sglang:token_ids", "r": "sglang:response_token_ids"}


def prompt_ids(messages):
    """A chat template over bytes. Like those of reasoning models, it drops the thinking of earlier replies."""
    return [
        *"".join(f"<{m['role']}>{m['content'].rpartition('</think>')[2]}|" for m in messages).encode(),
        *b"<assistant>",
    ]


def with_tokens(shape, request, text):
    """As the two servers' protocol references give them."""
    prompt, sampled = prompt_ids(request["messages"]), list(f"{text}|".encode())
    body = completion(text, tokens=(len(prompt), len(sampled)))
    body["usage"]["prompt_tokens_details"] = {"cached_tokens": 3}
    scores = [{"token": chr(byte), "logprob": -byte / 7, "bytes": [byte], "top_logprobs": []} for byte in sampled]
    (choice,) = body["choices"]
    choice["logprobs"] = {"content": scores} if request["logprobs"] else None
    assert request["return_token_ids"]
    if shape == "vllm":
        choice |= {"token_ids": sampled, "stop_reason": None}
        return body | {"prompt_token_ids": prompt, "prompt_logprobs": None}
    choice |= {shape.partition(":")[2]: sampled, "prompt_token_ids": prompt, "matched_stop": 124}
    return body | {"metadata": {"weight_version": "default"}}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """One job in text mode, with a branch at step 1. A task's instruction tells the server how to behave."""
    folder, requests, faults = tmp_path_factory.mktemp("job"), defaultdict(list), [error(500, f"Cannot serve {KEY}")]

    def respond(request):
        name, step = request["messages"][1]["content"], steps_taken(request)
        requests[name].append(request)
        match name:
            case "plain":
                return faults.pop() if faults else PLAIN[step]
            case "flaky":
                return completion("true", tokens=(2**70, 1)) if len(requests[name]) % 2 else (500, {})
            case "long":
                return (400, {"error": {"code": "context_length_exceeded"}}) if step else "true"
            case "echo":
                return error(400, f"Invalid: {request['messages'][-1]}") if step else "echo model not found"
        return with_tokens(SHAPES[name], request, WITH_TOKENS[step])

    test = {"plain": [passes_if(f'[ "$(wc -l </a)" = 2 ] && [ -z "$({SEARCH})" ]')]}
    names = ["plain", "flaky", "long", "echo", *SHAPES]
    tasks = [write_task(folder / name, *test.get(name, ()), files={"instruction.md": name}) for name in names]
    with ModelServer() as server:
        server.respond = respond
        policy = server.policy | {"temperature": 0.5, "api_key_env": "MY_KEY", "max_retries": 1}
        job = JobRun(folder, tasks, policy, branch={"states": [1], "rollouts_per_state": 1})
        text = job.run(env={"MY_KEY": KEY}, expect=1)
    return SimpleNamespace(job=job, text=text, requests=requests, first=server.requests[0])


def steps_of(job, name, kind):
    (rollout,) = job.table("rollouts", task_name=name, kind=kind)
    return rollout, job.table("steps", rollout_id=rollout["rollout_id"])


def test_a_model_collects_and_its_branches_inherit_the_conversation(played):
    assert (played.first["path"], played.first["temperature"]) == ("/v1/chat/completions", 0.5)
    _, first, parent, child = played.requests["plain"]
    assert parent["messages"] == child["messages"]
    assert [message["content"] for message in child["messages"][1:]] == ["plain", PLAIN[0], "one\n[exit code: 1]"]
    assert [(value["step"], value["value"]) for value in played.job.table("values", task_name="plain")] == [(1, 1)]
    steps = [step for kind in ("collect", "branch") for step in steps_of(played.job, "plain", kind)[1]]
    seeds = {derive_seed(step["rollout_id"], step["step"]) for step in steps}
    assert steps[0]["reply"] == PLAIN[0] and len(seeds) == 3
    assert {request["seed"] for request in (first, parent, child)} == seeds


def test_the_key_reaches_the_server_and_nothing_else(played):
    job = played.job
    assert played.first["authorization"] == f"Bearer {KEY}"
    assert "Cannot serve [redacted]" in steps_of(job, "plain", "collect")[1][0]["failures"][0]
    assert KEY not in played.text + str([job.table(name) for name in ("steps", "states", "rollouts", "values")])
    assert not any(KEY.encode() in content for content in job.files().values())


@pytest.mark.parametrize("name", SHAPES)
def test_the_tokens_of_vllm_and_sglang_are_stored_as_given_and_each_prefix_once(played, name):
    (parent, steps), (child, own) = (steps_of(played.job, name, kind) for kind in ("collect", "branch"))
    given, context = {steps_taken(each): prompt_ids(each["messages"]) for each in played.requests[name]}, []
    for step in steps:
        prompt = context[: step["prompt_reused"]] + step["prompt_token_ids"]
        context = prompt + step["completion_token_ids"]
        assert prompt == given[step["step"]] and step["prompt_tokens"] == len(prompt)
        assert bytes(step["completion_token_ids"]).decode() == f"{WITH_TOKENS[step['step']]}|"
        assert step["logprobs"] == [-byte / 7 for byte in step["completion_token_ids"]]
        assert json.loads(step["usage"])["prompt_tokens_details"] == {"cached_tokens": 3}
    assert [step["prompt_extends"] for step in steps] == [None, True, False, True]
    assert [bytes(step["prompt_token_ids"]) for step in steps[2:]] == [
        b"echo b|<user>b|<assistant>",
        b"<user>c|<assistant>",
    ]
    for key in ("prompt_reused", "prompt_token_ids", "prompt_extends"):
        assert [step[key] for step in own] == [step[key] for step in steps[1:]]
    lengths = [len(reply.encode()) + 1 for reply in WITH_TOKENS]
    assert (child["completion_tokens"], parent["completion_tokens"]) == (sum(lengths[1:]), sum(lengths))


def test_an_overflow_is_graded_and_each_failure_has_its_blame(played):
    columns = ("reward", "stop_reason", "error", "blame", "attempts")
    ends = {(row["task_name"], row["kind"]): [row[name] for name in columns] for row in played.job.table("rollouts")}
    assert ends["flaky", "collect"] == [None, "error", "model_failed", "machine", 3]
    assert ends["echo", "collect"] == [None, "error", "model_failed", "unclear", 1]
    assert ends["long", "collect"] == [1, "context_overflow", None, None, 1]
    assert ends["long", "branch"] == [None, "error", "never_acted", "machine", 1]


def test_tool_calls_go_there_and_back_with_what_they_carry_and_bad_replies_cost_steps(tmp_path, model_server):
    first = calling(("execute_command", '{"command": "touch /a; echo hi"}'), ("execute_command", '{"command": "tou'))
    (message,) = (choice["message"] for choice in first["choices"])
    message["reasoning_content"], message["tool_calls"][0]["extra_content"] = "Hm.", {"signature": "s"}
    replies = [
        first,
        "I only talk.",
        error(500, "Failed to parse tool call arguments as JSON"),
        calling(("execute_command", '{"command": "rm /a"}')) | {"usage": {"prompt_tokens": 1, "completion_tokens": 9}},
        calling(("execute_command", '{"command": "rm /')),
        calling(("submit", "")),
    ]
    model_server.respond = lambda request: replies[steps_taken(request)]
    task = write_task(tmp_path / "t", passes_if("[ -f /a ]"))
    branch = {"states": [0, 4], "rollouts_per_state": 1, "actions": {"taken": True}}
    job = JobRun(tmp_path, task, model_server.policy | {"max_tokens": 9}, {"tool_mode": True}, branch=branch)
    job.run()
    assert {"execute_command", "submit"} <= {tool["function"]["name"] for tool in model_server.requests[0]["tools"]}
    last, *again = (request["messages"] for request in model_server.requests if steps_taken(request) == 5)
    asked, ran, refused, talk = last[2:6]
    assert [call["id"] for call in asked["tool_calls"]] == [ran["tool_call_id"], refused["tool_call_id"]]
    assert (asked["reasoning_content"], asked["tool_calls"][0]["extra_content"]) == ("Hm.", {"signature": "s"})
    assert "hi" in ran["content"] and "unparsed_arguments" in refused["content"] and talk["content"] == replies[1]
    assert again == [last] * 4 and [row["reward"] for row in job.table("rollouts")] == [1] * 5
    _, steps = steps_of(job, "t", "collect")
    ran_nothing = [step["finish_reason"] for step in steps if step["invalid_action"]]
    assert steps[0]["reasoning"] == "Hm." and ran_nothing == ["stop", "unparsable", "length", "tool_calls"]


def test_doctor_asks_each_model_for_a_reply(tmp_path, model_server):
    dead = model_server.policy | {"base_url": f"http://127.0.0.1:{unused_port()}/v1"}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), model_server.policy, branch={"policy": dead})
    lines = dict(line.split(None, 1) for line in cli("doctor", job.path, expect=1).stdout.splitlines())
    assert lines["policy"] == "ok" and lines["branch.policy"].startswith(f"no: The model server at {dead['base_url']}")
    assert [request["max_tokens"] for request in model_server.requests] == [16]


@pytest.mark.parametrize(
    ("refusal", "dockerfile"), [(error(404, "No m"), None), (error(401, "No key"), "RUN sleep 900")]
)
def test_a_wrong_name_or_key_stops_the_job_without_waiting_for_a_build(tmp_path, model_server, refusal, dockerfile):
    model_server.models = ["right"]
    model_server.respond = lambda request: "SUBMIT" if request["model"] == "right" else refusal
    job = JobRun(tmp_path, write_task(tmp_path / "t", dockerfile=dockerfile), model_server.policy)
    text = " ".join(job.run(expect=2).split())
    assert refusal[1]["error"]["message"] in text and "Check `model`" in text
    assert job.table("rollouts") == job.leftovers() == []
    if not dockerfile:
        job.run("policy.model=right")
        assert len(job.table("rollouts")) == len(job.table("states")) == 1


def test_a_server_that_stays_away_ends_the_run_and_the_rest_waits_for_the_next(tmp_path):
    with ModelServer() as gone:
        policy = gone.policy | {"max_outage_sec": 1}
    sections = {"collect": {"trajectories_per_task": 3}, "cluster": {"max_containers": 1}}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), policy, **sections)
    assert "Waiting for it" in " ".join(job.run(expect=1).split())
    assert [(row["error"], row["reward"]) for row in job.table("rollouts")] == [("model_unreachable", None)]
    with ModelServer(gone.server_port):
        job.run(expect=1)
    assert len(job.table("rollouts", reward=1)) == 2


def test_the_token_cap_holds_over_runs_and_can_be_raised(tmp_path, model_server):
    model_server.respond = lambda request: completion("SUBMIT" if steps_taken(request) else "true", tokens=(90, 10))
    sections = {"collect": {"trajectories_per_task": 4}, "cluster": {"max_containers": 1}}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), model_server.policy, max_total_tokens=350, **sections)
    assert "max_total_tokens" in job.run(expect=1)
    asked = len(model_server.requests)
    assert 4 <= asked <= 5 and {row["reward"] for row in job.table("rollouts")} == {1}
    job.run(expect=1)
    assert len(model_server.requests) == asked
    assert "Tokens: 720 in prompts, 80 in completions" in job.run("max_total_tokens=9999")
    assert len(job.table("rollouts", reward=1)) == 4
