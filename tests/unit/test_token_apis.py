"""`api: tokens` against a server with vLLM's routes, whose tokens are bytes. tests/heavy has the real llama.cpp."""

from contextlib import aclosing

from support.fakes import prepared_task
from support.model_server import error
from support.tasks import write_task

from llenvs_ray.core.policy_config import OpenAIConfig
from llenvs_ray.core.records import Turn
from llenvs_ray.env.policy import PolicyInput
from llenvs_ray.policies.model.client import ModelClient
from llenvs_ray.policies.openai import OpenAIPolicy

SAMPLED = [300, *b"|"]
"""Tokenising the reply's text would never give the first of these."""


def answer(path, request):
    match path, request:
        case "/tokenize", {"messages": messages, "add_generation_prompt": for_reply}:
            return {"tokens": list(("".join(f"{each['content']}|" for each in messages) + ">" * for_reply).encode())}
        case "/tokenize", {"prompt": text, "add_special_tokens": False}:
            return {"tokens": list(text.encode())}
        case "/detokenize", _:
            return {"prompt": bytes(request["tokens"]).decode()}
        case "/v1/completions", {"max_tokens": None, "return_token_ids": True, "seed": 7} if "messages" not in request:
            logprobs = {"token_logprobs": [-1.0, -2.0]}
            return {"choices": [{"text": "ls", "token_ids": SAMPLED, "logprobs": logprobs, "finish_reason": "stop"}]}
    return error(404, "Not Found")


async def test_a_prompt_is_the_earlier_ids_and_those_of_what_followed_them(tmp_path, model_server):
    model_server.respond = lambda request: answer(model_server.requests[-1]["path"], request)
    config, prepared = (
        OpenAIConfig(**model_server.policy, api="tokens", system_prompt="S"),
        prepared_task(write_task(tmp_path)),
    )
    async with aclosing(ModelClient(config)) as client:
        act = OpenAIPolicy(config, client).act
        first = await act(PolicyInput(prepared.task, prepared.params, [], 0, 7))
        turns = [Turn(first.action, "a", 0, calls=first.calls), Turn("forced", "b", 0)]
        (call,) = (await act(PolicyInput(prepared.task, prepared.params, turns, 0, 7))).calls
    assert model_server.requests[-1]["prompt"] == [*b"S|Do the task.\n|>", *SAMPLED, *b"a|forced|b|>"]
    assert (call.prompt_extends, call.completion_token_ids, call.logprobs) == (True, tuple(SAMPLED), (-1, -2))
    assert [each["path"] for each in model_server.requests].count("/apply-template") == 1
