"""The `terminus-2` policy, on real terminals, and beside Harbor's own Terminus-2."""

import json
import re

import pytest
from model_server import completion, error, steps_taken
from support import JobRun, passes_if, write_task

from llenvs_ray.env.keystrokes import keys_to_text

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


def keys(*typed, done=False, seconds=1.5):
    commands = [{"keystrokes": text, "duration": seconds} for text in typed]
    return json.dumps({"analysis": "a", "plan": "p", "commands": commands, "task_complete": done})


def xml(*typed, done=False):
    commands = "".join(f'<keystrokes duration="1.5">{text}</keystrokes>\n' for text in typed)
    parts = f"<analysis>a</analysis>\n<plan>p</plan>\n<commands>\n{commands}</commands>"
    return f"<response>\n{parts}\n<task_complete>{str(done).lower()}</task_complete>\n</response>"


def terminus(server, **settings):
    return server.policy | {"type": "terminus-2", **settings}


def texts(request):
    return [message["content"] for message in request["messages"]]


def test_a_duration_is_capped_at_a_minute():
    action = keys_to_text([("a", 1e9), ("b", -1), ("c", float("nan")), ("d", 2.5)], submit=False)
    assert [command["duration"] for command in json.loads(action)["commands"]] == [60, 0, 0, 2.5]


@pytest.mark.parametrize(("parser", "form"), [("json", keys), ("xml", xml)])
def test_the_model_is_told_what_harbors_own_terminus_tells_it(tmp_path, model_server, parser, form):
    replies = [form("touch /a; echo one\n"), "No form at all.", f"Well: {form('echo two\n')}", *[form(done=True)] * 2]
    model_server.respond = lambda request: replies[steps_taken(request)]
    files = {"environment/SKILL.md": SKILL}
    image = {"dockerfile": "COPY SKILL.md /skills/tidy/", "environment": SERVERS, "files": files}
    task = write_task(tmp_path / "t", passes_if("[ -f /a ]"), **image)
    kwargs = {"api_base": model_server.url, "parser_name": parser, "record_terminal_session": False}
    original = {"type": "harbor", "agent": "terminus-2", "model": "openai/m", "kwargs": kwargs}
    told = []
    for name, policy in {"ours": terminus(model_server, parser=parser), "original": original}.items():
        (tmp_path / name).mkdir()
        job = JobRun(tmp_path / name, task, policy)
        job.run(env={"OPENAI_API_KEY": "sk-0123456789"})
        assert [(row["reward"], row["completion_tokens"]) for row in job.table("rollouts")] == [(1, 25)]
        told.append(
            [re.sub(r"\s+", " ", re.sub(r"root@\S+", "$", text)).strip() for text in texts(model_server.requests[-1])]
        )
    assert told[0] == told[1] and len(told[0]) == 9
    assert all(words in told[0][0] for words in ("localhost:9/sse", "serve -v", "Keeps &lt;files&gt; neat"))


@pytest.mark.parametrize("restore", ["replay", pytest.param("auto", marks=pytest.mark.root)])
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
def test_a_full_context_is_handed_over_and_a_branch_goes_on_with_the_new_one(
    tmp_path, model_server, settings, refuses, purposes, carried
):
    model_server.respond = handing_over(refuses)
    task, branch = write_task(tmp_path / "t", passes_if("[ -f /a ]")), {"states": [2], "rollouts_per_state": 1}
    job = JobRun(tmp_path, task, terminus(model_server, **settings), branch=branch)
    job.run()
    assert [(row["reward"], row["stop_reason"]) for row in job.table("rollouts")] == [(1, "submitted")] * 2
    (step,) = job.table("steps", step=1)
    assert [call["purpose"] for call in json.loads(step["side_calls"] or "[]")] == purposes
    parent, child = map(texts, model_server.requests[-2:])
    assert step["prompt_extends"] is False and parent == child and carried in parent[-3]
    assert keys("touch /a\n") not in parent


def test_without_a_handoff_an_overflow_ends_the_episode_and_is_graded(tmp_path, model_server):
    model_server.respond = handing_over(["ACTION"])
    job = JobRun(tmp_path, write_task(tmp_path / "t", passes_if("[ -f /a ]")), terminus(model_server, summarize=False))
    job.run()
    assert [(row["reward"], row["stop_reason"]) for row in job.table("rollouts")] == [(1, "context_overflow")]


def test_a_cut_off_reply_types_nothing_and_a_turned_down_submit_must_be_confirmed_anew(tmp_path, model_server):
    done = keys(done=True)
    model_server.script(completion(keys("touch /a\n"), "length"), done, done, keys("touch /a\n", done=True), done)
    params = {"continue_until_timeout": True, "continue_mode": "same_conversation"}
    job = JobRun(tmp_path, write_task(tmp_path / "t", passes_if("[ -f /a ]")), terminus(model_server), params)
    job.run()
    told = texts(model_server.requests[-1])[2::2]
    expected = ["NONE of the actions", "Are you sure", "did not pass", "Are you sure"]
    assert all(words in text for words, text in zip(expected, told, strict=True))
    assert job.table("rollouts")[0]["reward"] == 1
