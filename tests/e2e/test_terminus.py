"""The `terminus-2` policy, on real terminals, and beside Harbor's own Terminus-2."""

import json
import re
from contextlib import asynccontextmanager

import pytest
from pydantic import TypeAdapter
from support.jobs import JobRun
from support.model_server import completion, error, steps_taken
from support.tasks import passes_if, write_task
from support.terminus import keys, terminus, texts

from llenvs_ray.core.errors import ContextOverflowError, ModelError
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.policy_config import PolicyConfig
from llenvs_ray.dataset.tables import arrow, step_row, turn_from
from llenvs_ray.env.episode import Episode
from llenvs_ray.env.policy import PolicyInput
from llenvs_ray.policies.registry import PolicyCache
from llenvs_ray.sandbox.prepared_task import prepare_task
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.task import load_task

SKILL = "---\nname: tidy\ndescription: Keeps <files> neat\n---\nText."
SERVERS = """skills_dir = "/skills"
[[environment.mcp_servers]]
name = "web"
transport = "sse"
url = "http://localhost:9/sse"
[[environment.mcp_servers]]
name = "local"
transport = "stdio"
command = "serve"
args = ["-v"]"""


def xml(*typed, done=False):
    commands = "".join(f'<keystrokes duration="1.5">{text}</keystrokes>\n' for text in typed)
    parts = f"<analysis>a</analysis>\n<plan>p</plan>\n<commands>\n{commands}</commands>"
    return f"<response>\n{parts}\n<task_complete>{str(done).lower()}</task_complete>\n</response>"


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "t", passes_if("[ -f /a ]"))


@asynccontextmanager
async def playing(runtime, task, **params):
    """An episode in a real terminal, without a job around it."""
    prepared = await prepare_task(runtime, load_task(task), EnvParams(text_exec_mode="tmux_session", **params))
    sandbox = await Sandbox.start(prepared)
    try:
        yield Episode(sandbox)
    finally:
        await sandbox.close()


async def decide(episode, policy, turns=None):
    """With a new instance of the policy, as a branch has."""
    prepared, config = episode.sandbox.prepared, TypeAdapter(PolicyConfig).validate_python(policy)
    view = PolicyInput(
        prepared.task,
        prepared.params,
        turns or episode.turns,
        0,
        7,
        clock=episode.clock,
        idle_sandbox=episode.idle_sandbox,
    )
    return await PolicyCache().for_rollout(config).act(view)


async def finish(episode, policy):
    while not episode.stop_reason:
        await episode.step(await decide(episode, policy))
    return (await episode.grade()).reward


@pytest.mark.parametrize(("parser", "form"), [("json", keys), ("xml", xml)])
async def test_the_model_is_told_what_harbors_own_terminus_tells_it(
    tmp_path, runtime, model_server, monkeypatch, parser, form
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789")
    replies = [form("touch /a; echo one\n"), "No form at all.", f"Well: {form('echo two\n')}", *[form(done=True)] * 2]
    model_server.respond = lambda request: replies[steps_taken(request)]
    files = {"environment/SKILL.md": SKILL}
    image = {"dockerfile": "COPY SKILL.md /skills/tidy/", "environment": SERVERS, "files": files}
    task = write_task(tmp_path / "t", passes_if("[ -f /a ]"), **image)
    kwargs = {"api_base": model_server.url, "parser_name": parser, "record_terminal_session": False}
    original = {"type": "harbor", "agent": "terminus-2", "model": "openai/m", "kwargs": kwargs}
    told = []
    for policy in (terminus(model_server, parser=parser), original):
        async with playing(runtime, task) as episode:
            assert await finish(episode, policy) == 1
        assert sum(call.completion_tokens for turn in episode.turns for call in turn.calls) == 25
        told.append(
            [re.sub(r"\s+", " ", re.sub(r"root@\S+", "$", text)).strip() for text in texts(model_server.requests[-1])]
        )
        told[-1][0] = told[-1][0].removesuffix(" $")  # On a busy machine, the first screen can precede the prompt.
    assert told[0] == told[1] and len(told[0]) == 9
    assert all(words in told[0][0] for words in ("localhost:9/sse", "serve -v", "Keeps &lt;files&gt; neat"))


@pytest.mark.parametrize("restore", ["replay", "auto"])
def test_a_branch_has_the_screen_the_programs_and_the_open_confirmation_of_its_parent(tmp_path, model_server, restore):
    replies = [
        keys("cd /tmp; X=7; seq 9000\n"),
        keys("cat >typed\n", "a;", "Enter"),
        keys("C-d", "echo $X >>typed; cat typed\n", done=True),
        keys(done=True),
    ]
    model_server.respond = lambda request: replies[steps_taken(request)]
    task = write_task(tmp_path / "t", passes_if("[ \"$(xargs </tmp/typed)\" = 'a; 7' ]"))
    job = JobRun(tmp_path, task, terminus(model_server), branch={"rollouts_per_state": 1, "restore": restore})
    job.run(f"branch.count_unfaithful={restore == 'replay'}")  # One state has a running program.
    assert [(value["value"], value["n"]) for value in job.table("values")] == [(1, 1)] * 4
    finals = [texts(request) for request in model_server.requests if steps_taken(request) == 3]
    assert finals == [finals[0]] * 5
    assert re.search(r"seq 9000\n1\n2\n.*output limited to 10000 bytes.*\n9000\n", finals[0][2], re.DOTALL)
    assert "a;\n7\n" in finals[0][6] and "Are you sure" in finals[0][6]
    if restore == "auto":
        methods = [state["restore_method"] for state in job.table("states")]
        assert methods[1:] == ["snapshot_fs", "snapshot_exact", "snapshot_fs"]


def handing_over(refuses):
    """A model that works once, finds its context full, and in a new one is done."""

    def respond(request):
        last = request["messages"][-1]["content"]
        marks = {"hand off": "SUMMARY", "picking up": "QUESTIONS", "few questions": "ANSWERS", "Briefly": "BRIEF"}
        answer = next((answer for words, answer in marks.items() if words in last), None)
        if answer in refuses or (not answer and keys("touch /a\n") in texts(request) and "ACTION" in refuses):
            return error(400, "This model's maximum context length is 1000 tokens.")
        is_first = len(request["messages"]) == 1
        return answer or (completion(keys("touch /a\n"), tokens=(900, 5)) if is_first else keys(done=True))

    return respond


@pytest.mark.parametrize(
    ("settings", "refuses", "purposes", "carried"),
    [
        ({"context_tokens": 1000, "summarize_below_tokens": 99}, [], ["summary", "questions", "answers"], "ANSWERS"),
        ({}, ["ACTION", "SUMMARY"], ["short_summary"], "BRIEF"),
        ({}, ["ACTION", "SUMMARY", "BRIEF"], [], "Current state: "),
    ],
)
async def test_a_full_context_is_handed_over_and_a_branch_goes_on_with_the_new_one(
    task, runtime, model_server, settings, refuses, purposes, carried
):
    model_server.respond, policy = handing_over(refuses), terminus(model_server, **settings)
    async with playing(runtime, task) as episode:
        assert await finish(episode, policy) == 1
        rows = arrow("steps", [step_row("r", step, turn) for step, turn in enumerate(episode.turns)]).to_pylist()
        await decide(episode, policy, [turn_from(row) for row in rows[:2]])
    assert [call["purpose"] for call in json.loads(rows[1]["side_calls"] or "[]")] == purposes
    parent, child = map(texts, model_server.requests[-2:])
    assert rows[1]["prompt_extends"] is False and parent == child and carried in parent[-3]
    assert episode.stop_reason == "submitted" and keys("touch /a\n") not in parent


async def test_a_count_that_cannot_be_true_is_not_taken_from_harbors_own_terminus(
    task, runtime, model_server, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789")
    model_server.script(completion(keys(done=True), tokens=(2**70, 5)))
    kwargs = {"api_base": model_server.url, "record_terminal_session": False}
    async with playing(runtime, task) as episode:
        await finish(episode, {"type": "harbor", "agent": "terminus-2", "model": "openai/m", "kwargs": kwargs})
    assert [(call.prompt_tokens, call.completion_tokens) for call in episode.turns[0].calls] == [(None, 10)]


async def test_only_a_real_overflow_with_no_handoff_left_ends_the_episode(task, runtime, model_server):
    model_server.respond, policy = handing_over(["ACTION"]), terminus(model_server)
    async with playing(runtime, task) as episode:
        await episode.step(await decide(episode, policy))
        with pytest.raises(ContextOverflowError):
            await decide(episode, policy | {"summarize": False})
        model_server.script(full := error(400, "Too long", code="context_length_exceeded"))
        with pytest.raises(ContextOverflowError, match="Not even the task"):
            await decide(episode, policy)
        model_server.script(full, error(500, "Context size has been exceeded."))
        with pytest.raises(ModelError):
            await decide(episode, policy | {"max_retries": 0})


async def test_a_cut_off_reply_types_nothing_and_a_turned_down_submit_must_be_confirmed_anew(
    task, runtime, model_server
):
    done = keys(done=True)
    model_server.script(completion(keys("touch /a\n"), "length"), done, done, keys("touch /a\n", done=True), done)
    async with playing(runtime, task, continue_until_timeout=True, continue_mode="same_conversation") as episode:
        assert await finish(episode, terminus(model_server)) == 1
    told = texts(model_server.requests[-1])[2::2]
    expected = ["NONE of the actions", "Are you sure", "did not pass", "Are you sure"]
    assert all(words in text for words, text in zip(expected, told, strict=True))
    assert episode.turns[0].invalid_action


def test_a_job_has_no_limit_on_steps_and_a_stored_one_keeps_the_limit_that_it_had(tmp_path, model_server):
    model_server.respond = lambda request: keys("true\n", seconds=0, done=steps_taken(request) >= 32)
    job = JobRun(tmp_path, write_task(tmp_path / "t", toml="[agent]\ntimeout_sec = 2400"), terminus(model_server))
    job.run()
    assert [(row["stop_reason"], row["n_steps"]) for row in job.table("rollouts")] == [("submitted", 34)]

    job.output = tmp_path / "earlier"
    job.run("output=earlier", "environment.params.trajectory_timeout=900")  # This stores the limits of 0.1.0.
    assert "stored job's limits" in job.run("output=earlier", "collect.trajectories_per_task=2")
    assert [(row["stop_reason"], row["n_steps"]) for row in job.table("rollouts")] == [("max_steps", 30)] * 2
