"""One request to a model: what is sent, what is kept of the reply, and what each failure leads to."""

import asyncio
import itertools
import json
import threading
import time
from contextlib import suppress
from dataclasses import replace
from email.utils import formatdate
from functools import partial
from urllib.parse import quote

import pytest
from support.model_server import ModelServer, calling, completion, error, unused_port
from support.tasks import write_task

from llenvs_ray.core.errors import (
    ContextOverflowError,
    ConversationRefusedError,
    JobError,
    ModelError,
    ModelUnreachableError,
)
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.policy_config import OpenAIConfig, TerminusConfig
from llenvs_ray.core.records import ToolResult, Turn
from llenvs_ray.dataset.tables import arrow, step_row, turn_from
from llenvs_ray.env.clock import Clock
from llenvs_ray.env.policy import PolicyInput
from llenvs_ray.policies.conversation import PromptFormat, exchanges
from llenvs_ray.policies.model.echoed_fields import add_to_memory
from llenvs_ray.policies.model.failures import RequestError
from llenvs_ray.policies.model.replies import parse_reply
from llenvs_ray.policies.registry import PolicyCache, check_policy
from llenvs_ray.policies.terminus.policy import encode_memory
from llenvs_ray.sandbox.actions.tool_calls import calls_in, calls_to_text
from llenvs_ray.tasks.task import load_task
from llenvs_ray.tasks.variables import redacted

KEY = "sk-secret-0123456789"
CUT_SHORT = b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"choices'
PASSING_FAULTS = {
    "429 ": error(429, "Slow down"),
    "500 ": error(500, "Out of memory"),
    "disconnected": b"",
    "without sending complete": CUT_SHORT,
    "not a chat completion": {"choices": []},
    "not JSON": b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 6\r\n\r\n<html>",
    "is empty": completion(None, tokens=(10, 0)),
    "`abort`": completion("rm -rf /tm", "abort"),
    "Context size": error(500, "Context size has been exceeded."),
    "Upstream": {"error": {"code": 504, "message": "Upstream timed out"}},
}
OVERFLOWS = [
    "This model's maximum context length is 4096 tokens.",
    "max_tokens must be at least 1, got -12.",
    "The input (9 tokens) is longer than the model's context length (8 tokens).",
    "Input length 9 exceeds the maximum allowed input length of 8 tokens.",
    "`inputs` tokens + `max_new_tokens` must be <= 8.",
    "input length and `max_tokens` exceed context limit",
    "The input token count (9) exceeds the maximum number of tokens allowed (8).",
    "request (4390 tokens) exceeds the available context size (4096 tokens), try increasing it",
    "Requested tokens (2285) exceed context window of 2048",
    "Prompt is 11543 tokens but the model context window is 4096 tokens.",
]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return load_task(write_task(tmp_path_factory.mktemp("task")))


@pytest.fixture
def view(task, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("llenvs_ray.policies.model.client._FIRST_BACKOFF", 0.001)
    monkeypatch.setattr("llenvs_ray.policies.model.client._POLL_SECONDS", 0.02)
    return PolicyInput(task, EnvParams(), [Turn("ls", "a", 0)], 0, 7)


def policy_of(server, **settings):
    kind = TerminusConfig if settings.get("type") == "terminus-2" else OpenAIConfig
    return PolicyCache().for_rollout(kind(**server.policy | settings))


def having_seen(view, observation):
    return replace(view, turns=[Turn("cat log", observation, 0)])


def is_greeting(request):
    return len(request["messages"]) == 1


@pytest.fixture(params=["text", "tools", "terminus", "litellm"])
def player(request, view, model_server):
    """For each way to ask a model: a function from settings to a policy, and a view in mid-episode."""
    if request.param == "tools":
        view = replace(view, params=EnvParams(tool_mode=True))
    if request.param == "terminus":
        view = replace(
            view, turns=[replace(view.turns[0], memory=encode_memory({}, [{"role": "user", "content": "Go"}]))]
        )
    own = {"terminus": {"type": "terminus-2"}, "litellm": {"api": "litellm", "model": "hosted_vllm/m"}}
    return partial(policy_of, model_server, **own.get(request.param, {})), view


async def test_sampling_is_never_left_to_the_server(view, model_server):
    await policy_of(model_server, max_tokens=9, extra_body={"top_k": 3}).act(view)
    wanted = {"temperature": 1, "top_p": 1, "max_tokens": 9, "top_k": 3, "seed": 7, "logprobs": True}
    assert model_server.requests[0].items() >= wanted.items()


@pytest.mark.parametrize("said", PASSING_FAULTS)
async def test_a_passing_fault_is_tried_again_and_recorded_and_a_lasting_one_is_an_error(view, model_server, said):
    model_server.script(PASSING_FAULTS[said], "pwd", PASSING_FAULTS[said])
    policy = policy_of(model_server, max_retries=1)
    decision = await policy.act(view)
    (failure,) = decision.calls[0].failures
    assert decision.action == "pwd" and said in failure
    with pytest.raises(ModelError, match=said):
        await policy.act(view)
    assert [request["seed"] for request in model_server.requests] == [7] * 4


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (error(401, f"Wrong key {KEY}"), JobError),
        (error(404, "The model `m` does not exist."), JobError),
        (error(429, "insufficient_quota"), JobError),
        (error(400, "No m", code="model_not_found"), JobError),
        (error(400, "Unknown parameter"), ConversationRefusedError),
        (error(400, "Too much", code="context_length_exceeded"), ContextOverflowError),
        (error(500, "Too much", type="exceed_context_size_error"), ContextOverflowError),
        *((error(400, said), ContextOverflowError) for said in OVERFLOWS),
        (error(429, "Come back tomorrow", {"Retry-After": "86400"}), ModelUnreachableError),
    ],
)
async def test_what_no_retry_would_mend_is_not_tried_again(view, model_server, answer, kind):
    model_server.script(answer)
    with pytest.raises(kind) as caught:
        await policy_of(model_server).act(view)
    assert type(caught.value) is kind and KEY not in str(caught.value) and len(model_server.requests) == 1


async def test_a_first_prompt_can_overflow_and_its_refusal_is_not_the_policys_doing(view, model_server):
    model_server.script(error(400, "context_length_exceeded"), error(400, "No system role"))
    policy, first = policy_of(model_server), replace(view, turns=[])
    with pytest.raises(ContextOverflowError):
        await policy.act(first)
    with pytest.raises(ModelError) as caught:
        await policy.act(first)
    assert caught.value.blame == "machine"


@pytest.mark.parametrize("header", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)])
async def test_retry_after_is_waited_for_and_is_not_the_policys_time(view, model_server, header):
    model_server.script(error(429, "Slow down", {"Retry-After": header()}), "pwd")
    policy, clock, began = policy_of(model_server), Clock(), time.monotonic()
    await policy.act(replace(view, clock=clock))
    assert time.monotonic() - began - clock.elapsed >= 0.7


async def test_a_server_that_is_absent_and_then_loading_uses_up_no_retries(view, model_server):
    port, told = unused_port(), []
    policy = policy_of(model_server, base_url=f"http://127.0.0.1:{port}/v1", max_retries=0)
    acting = asyncio.create_task(policy.act(replace(view, notify=told.append)))
    while not told and not acting.done():
        await asyncio.sleep(0.01)
    with ModelServer(port, answers=[*[error(503, "Loading")] * 5, "pwd"]):
        decision = await acting
    assert decision.action == "pwd" and len(decision.calls[0].failures) == 2 and "up to 600 s" in told[0]


async def test_the_wait_for_a_server_is_bounded(view, model_server):
    policy = policy_of(model_server, base_url=f"http://127.0.0.1:{unused_port()}/v1", max_outage_sec=0.1)
    with pytest.raises(ModelUnreachableError, match="max_outage_sec"):
        await policy.act(view)


async def test_siblings_share_an_endpoint_in_every_actor_and_leave_one_that_is_gone(view, model_server):
    async def answers(policy):
        return [(await policy.act(replace(view, affinity_key=str(affinity_key)))).action for affinity_key in range(24)]

    model_server.script("first")
    with ModelServer(answers=["second"]) as other:
        one, two = (policy_of(model_server, base_url=[model_server.url, other.url], max_retries=0) for _ in range(2))
        seen = await answers(one)
        assert set(seen) == {"first", "second"} and await answers(two) == seen
    assert await answers(one) == ["first"] * 24


async def test_all_actors_together_keep_to_the_concurrency(view, model_server):
    room, full = threading.Semaphore(5), threading.Barrier(5)

    def respond(_):
        if not room.acquire(blocking=False):
            return error(400, "Too many at once")
        with suppress(threading.BrokenBarrierError):
            full.wait(10)
        time.sleep(0.05)
        room.release()
        return "pwd"

    model_server.respond = respond
    config = OpenAIConfig(**model_server.policy, max_concurrency=5)
    actors = PolicyCache(), PolicyCache()
    shares = [(actor.for_rollout(config), count) for actor, count in zip(actors, (9, 6), strict=True)]
    for number, actor in enumerate(actors):
        actor.set_rank(number, 2)
    await asyncio.gather(*(policy.act(view) for policy, count in shares for _ in range(count)))
    assert not full.broken


async def test_token_ids_are_done_without_where_refused_unless_the_job_insists(view, model_server):
    refusal = error(400, "Unrecognized request argument supplied: return_token_ids")
    model_server.respond = lambda request: refusal if "return_token_ids" in request else "pwd"
    policy = policy_of(model_server, max_retries=0)
    for _ in range(2):
        assert (await policy.act(view)).calls[0].completion_token_ids is None
    assert [request["logprobs"] for request in model_server.requests] == [True] * 3
    refusing, with_ids = model_server.respond, completion("pwd") | {"prompt_token_ids": [1]}
    with_ids["choices"][0]["token_ids"] = [2]
    model_server.script(with_ids)
    assert (await policy_of(model_server, token_ids=True).act(view)).calls[0].completion_token_ids == (2,)
    for respond in (refusing, lambda _: "pwd"):
        model_server.respond = respond
        with pytest.raises(JobError, match="token_ids: true"):
            await policy_of(model_server, token_ids=True).act(view)


async def test_the_limit_on_a_reply_takes_its_newer_name_where_the_server_asks_for_that(view, model_server):
    refusal = error(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    model_server.script(refusal, "pwd", "pwd", refusal)
    policy = policy_of(model_server, max_tokens=9, max_retries=0)
    for _ in range(2):
        assert (await policy.act(view)).calls[0].failures == ()
    with pytest.raises(ConversationRefusedError):
        await policy.act(view)
    limits = [(request.get("max_tokens"), request.get("max_completion_tokens")) for request in model_server.requests]
    assert limits == [(9, None), *[(None, 9)] * 3]


async def test_a_wrong_name_is_found_before_any_rollout_and_a_listed_one_costs_no_request(view, model_server):
    await check_policy(OpenAIConfig(**model_server.policy))
    assert not model_server.requests
    model_server.script(error(404, "No such model"))
    with pytest.raises(JobError, match=r"No such model.*It has m\."):
        await check_policy(OpenAIConfig(**model_server.policy | {"model": "n"}))


async def test_litellm_reaches_another_provider(view, model_server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    reply = {"id": "1", "type": "message", "role": "assistant", "model": "m", "stop_reason": "end_turn"}
    reply |= {"content": [{"type": "text", "text": "pwd"}], "usage": {"input_tokens": 11, "output_tokens": 2}}
    model_server.script(error(429, "Slow down"), reply, error(400, "prompt is too long"), error(401, f"Bad {KEY}"))
    settings = {"api": "litellm", "model": "anthropic/m", "base_url": model_server.url.removesuffix("/v1")}
    policy = policy_of(model_server, **settings)
    (call,) = (decision := await policy.act(view)).calls
    assert (decision.action, call.prompt_tokens, call.completion_tokens, len(call.failures)) == ("pwd", 11, 2, 1)
    assert model_server.requests[0]["path"] == "/v1/messages"
    with pytest.raises(ContextOverflowError):
        await policy.act(view)
    with pytest.raises(JobError) as caught:
        await policy.act(view)
    assert KEY not in str(caught.value)
    absent = {"base_url": f"http://127.0.0.1:{unused_port()}", "max_outage_sec": 0}
    with pytest.raises(ModelUnreachableError):
        await policy_of(model_server, **settings | absent).act(view)


async def test_litellm_reaches_the_responses_api(view, model_server):
    text = {"type": "output_text", "text": "pwd", "annotations": []}
    output = [{"type": "message", "id": "2", "status": "completed", "role": "assistant", "content": [text]}]
    reply = {"id": "1", "object": "response", "created_at": 0, "model": "m", "status": "completed", "output": output}
    model_server.script(reply | {"usage": {"input_tokens": 11, "output_tokens": 2, "total_tokens": 13}})
    decision = await policy_of(model_server, api="responses", model="openai/m", temperature=0.5).act(view)
    assert (decision.action, decision.calls[0].prompt_tokens) == ("pwd", 11)
    (request,) = model_server.requests
    assert (request["path"], request["temperature"], request["authorization"]) == (
        "/v1/responses",
        0.5,
        f"Bearer {KEY}",
    )


ECHOES = [
    "Error: model not found",
    "Incorrect API key provided",
    "This model's maximum context length is 4096 tokens.",
    "Failed to parse tool call arguments",
    "logprobs is not supported",
    "insufficient_quota",
    "429: rate limit reached",
]


async def test_a_refusal_that_quotes_an_observation_is_one_error_of_unclear_blame(player, model_server):
    make, view = player
    policy = make()
    for seen in ECHOES:
        quoting = replace(view, turns=[replace(view.turns[0], observation=f"$ cat log\n{seen}\n")])
        for message in (f"Invalid content: {quoting.turns[0].observation!r}", seen):
            model_server.requests.clear()
            model_server.script(error(400, message, type="invalid_request_error"))
            with pytest.raises(ConversationRefusedError) as caught:
                await policy.act(quoting)
            assert len(model_server.requests) == 1
    assert (caught.value.code, caught.value.blame, caught.value.retry) == ("model_failed", "unclear", False)


async def test_an_overflow_is_known_though_the_conversation_speaks_of_contexts(view, model_server):
    model_server.script(error(400, OVERFLOWS[0]))
    with pytest.raises(ContextOverflowError):
        await policy_of(model_server).act(having_seen(view, "Set the maximum context length in config.json"))


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "The model `m` does not exist."),
        error(400, "Only 0 to 1", param="temperature"),
        (422, {"detail": [{"loc": ["body", "top_k"], "msg": "Extra inputs are not permitted"}]}),
        (403, "<html>Blocked</html>"),
    ],
)
async def test_a_refusal_stops_the_job_only_if_a_harmless_prompt_gets_it_too(view, model_server, refusal):
    policy = policy_of(model_server, extra_body={"top_k": 3})
    model_server.respond = lambda request: "OK" if is_greeting(request) else refusal
    with pytest.raises(ConversationRefusedError):
        await policy.act(view)
    model_server.script(refusal)
    with pytest.raises(JobError, match="Check"):
        await policy.act(view)


async def test_a_fault_that_follows_one_conversation_is_of_unclear_blame(view, model_server):
    fault, policy = error(500, "Context size has been exceeded."), policy_of(model_server)
    model_server.respond = lambda request: "OK" if is_greeting(request) else fault
    with pytest.raises(ConversationRefusedError, match="answers others"):
        await policy.act(view)
    model_server.script(fault)
    with pytest.raises(ModelError) as caught:
        await policy.act(view)
    assert (caught.value.blame, caught.value.retry) == ("machine", True)
    model_server.script(*[fault] * 5, "pwd")
    assert (await policy.act(view)).action == "pwd"


async def test_requests_that_fail_each_other_take_turns(view, model_server):
    count, room, together = itertools.count(), threading.Lock(), threading.Barrier(4)

    def respond(request):
        if next(count) < 8:
            together.wait(30)
        elif room.acquire(blocking=False):
            time.sleep(0.05)
            room.release()
            return "pwd"
        return error(500, "Context size has been exceeded.")

    model_server.respond, policy = respond, policy_of(model_server, max_retries=2)
    decisions = await asyncio.gather(*(policy.act(view) for _ in range(4)))
    assert [decision.action for decision in decisions] == ["pwd"] * 4


async def test_a_reply_that_is_not_whole_runs_nothing_and_is_not_sampled_again(player, model_server):
    make, view = player
    policy, spent = make(max_tokens=9), []
    half = json.dumps({"analysis": "", "plan": "", "commands": [{"keystrokes": "rm -rf /tm\n"}]})
    call = calling(("execute_command", '{"command": "rm -rf /tm"}'))["choices"][0]["message"]["tool_calls"]
    for finish_reason, answer in [
        ("length", completion(half, "length", tool_calls=call)),
        ("length", completion(half, "tool_calls", (10, 9), tool_calls=call)),
        ("length", completion(half, "stop", (10, 9))),
        ("length", completion(half, "model_length")),
        ("content_filter", completion(half, "content_filter", tool_calls=call)),
        ("content_filter", completion(None, refusal="I cannot")),
        ("unparsable", completion(None, "function_call_filter: MALFORMED_FUNCTION_CALL")),
        ("unparsable", error(500, "Failed to parse tool call arguments as JSON: [json.exception.parse_error.101]")),
        ("unparsable", error(500, "The model produced output that does not match the expected peg-native format")),
        ("unparsable", (500, {"error": "error parsing tool call: raw='{'"})),
        ("unparsable", error(400, "Adjust your prompt", code="tool_use_failed", failed_generation="context length")),
        ("stop", completion("", tokens=(10, 1))),
    ]:
        model_server.requests.clear()
        model_server.script(answer)
        decision = await policy.act(replace(view, report_tokens=spent.append))
        assert decision.complaint and decision.calls[-1].finish_reason == finish_reason, answer
        assert len(model_server.requests) == 1
    assert None not in spent


async def test_reasoning_that_is_counted_on_top_of_the_limit_cuts_nothing_off(view, model_server):
    model_server.script(completion("pwd", tokens=(10, 90), reasoning_content="Hm."))
    assert (await policy_of(model_server, max_tokens=9).act(view)).complaint is None


def with_scores(*scores):
    body = completion("pwd", reasoning="Hm.")
    body["choices"][0]["logprobs"] = {"content": [{"token": "a", "logprob": score} for score in scores]}
    return body


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("api", [{}, {"api": "litellm", "model": "openai/m"}])
async def test_the_other_shapes_of_a_reply_are_read(view, model_server, api):
    parts = [{"type": "text", "text": "p"}, {"type": "text", "text": "wd"}]
    policy = policy_of(model_server, max_retries=0, **api)
    for answer in [
        completion([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, *parts]),
        completion("pwd", reasoning=None, reasoning_content="Hm."),
        completion("pwd", reasoning="Hm.", reasoning_content=""),
        completion("pwd", reasoning_details=[{"type": "reasoning.text", "text": "Hm."}]),
        *(with_scores(-1, odd) for odd in (None, float("nan"), float("-inf"), 10**400, "low")),
    ]:
        model_server.script(answer)
        (call,) = (decision := await policy.act(view)).calls
        assert (decision.action, call.reasoning, call.logprobs) == ("pwd", "Hm.", None), answer


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places_in(item, (*path, key))


def put(value, path, new):
    if not path:
        return new
    value = value.copy()
    value[path[0]] = put(value[path[0]], path[1:], new)
    return value


def test_no_value_in_any_place_of_a_reply_can_break_a_dataset():
    whole = calling(("execute_command", '{"command": "ls"}'), reasoning_content="Hm.", extra_content={"a": "b"})
    whole["choices"][0] |= {"token_ids": [1], "logprobs": {"content": [{"logprob": -1}]}}
    whole |= {"prompt_token_ids": [2]}
    deep = json.loads("[" * 400 + "]" * 400)
    odd = [2**70, -1, 10**400, float("nan"), float("inf"), "\ud800", '{"a": "\\ud800"}', True, None, [], {}, deep, KEY]
    rows, failed = [], set()
    for path, value in itertools.product(places_in(whole), odd):
        try:
            reply = parse_reply(put(whole, path, value), [], None, lambda text: text.replace(KEY, ""))
        except RequestError:
            failed.add((path[-1:], str(value)))
            continue
        said = calls_to_text(reply.tool_calls)
        rows.append(
            step_row(
                "r",
                0,
                Turn(said, "", 0, reply=reply.text, calls=(reply.call,), memory=add_to_memory(reply.echoed_fields)),
            )
        )
    stored = arrow("steps", rows).to_pylist()
    assert len(stored) > 200 and KEY not in json.dumps(stored, allow_nan=False, ensure_ascii=False).encode().decode()
    assert not any("NaN" in (row["usage"] or "") or (row["prompt_tokens"] or 0) < 0 for row in stored)
    assert failed >= {(("prompt_tokens",), str(2**70)), (("finish_reason",), "\ud800")}


async def test_no_piece_of_a_key_is_kept_wherever_a_server_puts_it(view, model_server, monkeypatch):
    monkeypatch.setenv("MY_PASS", key := 'Zq81/x"Wm42+Lr73/Tb64')
    policy = policy_of(model_server, api_key_env="MY_PASS", max_retries=1)
    for padding in ("x" * length for length in (0, 170, 190, 470, 490)):
        page = f"{padding}{key}".encode()
        for junk in (
            b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page),
            {"echo": padding + key},
            error(500, padding + key),
            error(500, padding + quote(key, "")),
        ):
            model_server.script(junk, completion(f"echo {key}", reasoning=key) | {"usage": {"key": key}})
            kept = str(await policy.act(view))
            assert "echo [redacted]" in kept and not any(piece in kept for piece in ("Zq81", "Wm42", "Tb64")), junk


def test_a_secret_that_was_cut_is_still_redacted():
    assert redacted(f"{KEY[6:]} and {KEY[:14]}", [KEY]) == "[redacted] and [redacted]"


async def test_a_placeholder_for_a_key_changes_no_command(view, model_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "anything")
    model_server.script("touch anything")
    assert (await policy_of(model_server).act(view)).action == "touch anything"


async def then(policy, view):
    """The view after the policy's next action, which has been through a dataset."""
    decision = await policy.act(view)
    turn = Turn(decision.action, "a", 0, reply=decision.reply, memory=decision.memory)
    if view.params.tool_mode:
        results = tuple(ToolResult(call.id, call.name, "a") for call in calls_in(decision.action))
        turn = replace(turn, tool_results=results, action_type="tool_calls")
    (row,) = arrow("steps", [step_row("r", 0, turn)]).to_pylist()
    return replace(view, turns=[*view.turns, turn_from(row)])


async def test_what_a_reply_carried_is_sent_back_and_is_in_the_stored_conversation(player, model_server):
    make, view = player
    carried = {"reasoning_content": "Hm.", "reasoning_details": [{"signature": "s"}]}
    answer = calling(("submit", "{}"), ("submit", "{}"), **carried, reasoning=None, annotations=[])
    (message,) = (choice["message"] for choice in answer["choices"])
    message["content"], message["tool_calls"][1]["extra_content"] = "pwd", {"google": {"thought_signature": "t"}}
    model_server.script(answer)
    later = await then(make(), view)
    await make().act(later)
    sent = [message for message in model_server.requests[-1]["messages"] if message["role"] == "assistant"][-1]
    calls = {"tool_calls": message["tool_calls"]} if view.params.tool_mode else {}
    assert sent == {"role": "assistant", "content": "pwd", **carried, **calls}
    style = (
        PromptFormat("terminus-2", parser="json") if view.turns[0].memory else PromptFormat("openai", system_prompt="")
    )
    assert list(exchanges(style, "", later.turns))[-1].reply == sent


async def test_a_server_that_refuses_its_own_reasoning_is_spared_it(view, model_server):
    def respond(request):
        if any("reasoning" in message for message in request["messages"]):
            return error(400, "messages.4.assistant.reasoning: property 'reasoning' is unsupported")
        return completion("pwd", reasoning="Some reasoning.")

    model_server.respond = respond
    policy = policy_of(model_server, max_retries=0)
    await then(policy, await then(policy, await then(policy, view)))
    assert len(model_server.requests) == 4


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("reasoning_content", "Missing `reasoning_content` field in the assistant message at message index 2."),
        ("content", "Assistant message must have either content or tool_calls, but not none."),
    ],
)
async def test_a_field_that_a_server_wants_is_filled_in_where_a_turn_has_none(view, model_server, field, refusal):
    model_server.respond = lambda request: "pwd" if request["messages"][2].get(field) else error(400, refusal)
    silent = replace(view, turns=[Turn("", "[Nothing was run.]", None, invalid_action=True)])
    assert (await policy_of(model_server).act(silent)).action == "pwd"


async def test_terminus_does_not_type_a_draft_from_its_thinking(view, model_server):
    draft, final = (json.dumps({"analysis": "", "plan": "", "commands": [{"keystrokes": k}]}) for k in ("rm", "ls"))
    model_server.script(f"<think>{draft}</think>{final}")
    view = replace(view, turns=[replace(view.turns[0], memory=encode_memory({}, [{"role": "user", "content": "Go"}]))])
    action = json.loads((await policy_of(model_server, type="terminus-2").act(view)).action)
    assert [command["keystrokes"] for command in action["commands"]] == ["ls"]


async def test_half_a_character_in_a_reply_of_terminus_does_not_break_the_next_request(view, model_server):
    model_server.script(json.dumps({"analysis": "", "plan": "", "commands": [{"keystrokes": "ls", "\ud800": 1}]}))
    view = replace(view, turns=[replace(view.turns[0], memory=encode_memory({}, [{"role": "user", "content": "Go"}]))])
    policy = policy_of(model_server, type="terminus-2")
    await policy.act(await then(policy, view))
    assert "Unknown fields: ?" in model_server.requests[-1]["messages"][-1]["content"]


async def test_signed_thinking_goes_back_to_another_provider(view, model_server):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    reply = {"id": "1", "type": "message", "role": "assistant", "model": "m", "stop_reason": "tool_use"}
    reply |= {"usage": {"input_tokens": 11, "output_tokens": 2}}
    model_server.script(reply | {"content": [thinking, {"type": "tool_use", "id": "a", "name": "submit", "input": {}}]})
    policy = policy_of(model_server, api="litellm", model="anthropic/m", api_key_env="OPENAI_API_KEY")
    later = await then(policy, replace(view, params=EnvParams(tool_mode=True)))
    assert (await policy.act(later)).calls[0].reasoning == "Hm."
    assert model_server.requests[-1]["messages"][-2]["content"][0] == thinking


async def test_the_responses_api_gets_its_reasoning_back_and_its_errors_are_read_alike(view, model_server):
    thought = {"type": "reasoning", "id": "rs_1", "encrypted_content": "e"}
    thought |= {"summary": [{"type": "summary_text", "text": "Hm."}]}
    call = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "submit", "arguments": "{}"}
    reply = {"id": "1", "object": "response", "created_at": 0, "model": "m", "status": "completed"}
    reply |= {"output": [thought, call], "usage": {"input_tokens": 11, "output_tokens": 2, "total_tokens": 13}}
    cut = reply | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    unparsable, echo = error(500, "Failed to parse tool call"), error(400, f"Invalid: {ECHOES[0]}")
    model_server.script(reply, error(500, "Context size has been exceeded."), cut, unparsable, echo)
    policy = policy_of(model_server, api="responses", model="openai/m")
    later = await then(policy, replace(having_seen(view, ECHOES[0]), params=EnvParams(tool_mode=True)))
    (first,), (second,) = [(await policy.act(later)).calls for _ in range(2)]
    assert (first.finish_reason, first.reasoning, second.finish_reason) == ("length", "Hm.", "unparsable")
    assert [item["encrypted_content"] for item in model_server.requests[-1]["input"] if item.get("id") == "rs_1"] == [
        "e"
    ]
    with pytest.raises(ConversationRefusedError):
        await policy.act(later)
