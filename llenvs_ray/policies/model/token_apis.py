"""Uses the routes by which llama.cpp and vLLM take and give token ids. The server does all tokenising.

Each function returns a chat completion in vLLM's form, so that one parser reads them all.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from llenvs_ray.policies.model.failures import BAD_RESPONSE, RequestError

type Json = dict[str, Any]
type Post = Callable[[str, Json], Awaitable[Any]]
"""Sends a body to a path below the server's root."""

_END_OF_REPLY = "END0OF0REPLY0b1946ac9"
"""Stands in for a reply, so that the chat template shows what it writes after one."""
_CHAT_FIELDS = ("messages", "continuation", "chat_template_kwargs", "return_token_ids", "logprobs")


class Continuation(NamedTuple):
    """The token ids of a conversation up to the end of a reply, and the number of messages that follow it."""

    ids: list[int]
    n_new_messages: int


@dataclass(frozen=True)
class LlamaCpp:
    post: Post
    body: Json

    async def render(self, messages: list[Json], *, for_reply: bool = True) -> str:
        body = self.body | {"messages": messages, "add_generation_prompt": for_reply, "continuation": None}
        return str((await self.post("/apply-template", body))["prompt"])

    async def encode(self, text: str, *, is_start: bool) -> list[int]:
        return list((await self.post("/tokenize", {"content": text, "add_special": is_start}))["tokens"])

    async def complete(self, prompt: list[int]) -> Json:
        reply = await self.post(
            "/completion", _settings(self.body) | {"prompt": prompt, "return_tokens": True, "n_probs": 1}
        )
        entries, finish_reason = (
            reply.get("completion_probabilities"),
            "length" if reply["stop_type"] == "limit" else "stop",
        )
        return _as_chat(prompt, reply["tokens"], entries or [], reply["content"], finish_reason)


@dataclass(frozen=True)
class Vllm:
    post: Post
    body: Json

    async def render(self, messages: list[Json], *, for_reply: bool = True) -> str:
        shared = {name: self.body[name] for name in ("model", "chat_template_kwargs") if name in self.body}
        reply = await self.post("/tokenize", shared | {"messages": messages, "add_generation_prompt": for_reply})
        return str((await self.post("/detokenize", {"model": shared["model"], "tokens": reply["tokens"]}))["prompt"])

    async def encode(self, text: str, *, is_start: bool) -> list[int]:
        body = {"model": self.body["model"], "prompt": text, "add_special_tokens": False}  # `render` has them already.
        return list((await self.post("/tokenize", body))["tokens"])

    async def complete(self, prompt: list[int]) -> Json:
        # Without a null, this route stops after 16 tokens.
        body = {"max_tokens": None} | _settings(self.body) | {"prompt": prompt, "logprobs": 0, "return_token_ids": True}
        choice = (await self.post("/v1/completions", body))["choices"][0]
        entries = [{"logprob": each} for each in choice["logprobs"]["token_logprobs"]]
        return _as_chat(prompt, choice["token_ids"], entries, choice["text"], choice["finish_reason"])


async def complete_by_ids(server: LlamaCpp | Vllm) -> Json:
    """Answer a chat request from the ids of its `continuation`, and those of the messages that follow them."""
    try:
        prompt = await _extended(server) or await server.encode(
            await server.render(server.body["messages"]), is_start=True
        )
        return await server.complete(prompt)
    except (LookupError, TypeError, AttributeError) as error:
        raise RequestError(BAD_RESPONSE, f"its reply is neither llama.cpp's nor vLLM's: {error!r}") from None


async def with_llama_ids(server: LlamaCpp, response: Any) -> Any:
    """Add token ids to a chat completion if it is llama.cpp's, which has the sampled ones among its logprobs.

    It leaves out all but the last token of a character that takes several, so the counts have to be checked.
    """
    with suppress(LookupError, TypeError, RequestError):
        choice, usage = response["choices"][0], response["usage"]
        sampled = [entry["id"] for entry in choice["logprobs"]["content"]]
        if sampled and len(sampled) != usage["completion_tokens"]:
            choice["logprobs"] = None
        elif sampled:
            prompt = await server.encode(await server.render(server.body["messages"]), is_start=True)
            if len(prompt) == usage["prompt_tokens"]:
                response["prompt_token_ids"], choice["token_ids"] = prompt, sampled
    return response


async def _extended(server: LlamaCpp | Vllm) -> list[int] | None:
    """Return None unless the known ids begin like this conversation. They may be of another model or prompt."""
    messages, (known, n_new) = server.body["messages"], server.body.get("continuation") or ([], 0)
    if not known or len(messages) <= n_new:
        return None
    opening = await server.encode(await server.render(messages[:2], for_reply=False), is_start=True)
    if known[: len(opening)] != opening:
        return None
    marked = [*messages[: -n_new - 1], {"role": "assistant", "content": _END_OF_REPLY}, *messages[-n_new:]]
    if not (rest := (await server.render(marked)).partition(_END_OF_REPLY)[2]):
        return None
    ids = await server.encode(rest, is_start=False)
    return [*known, *ids[ids[0] == known[-1] :]]  # The model has ended its turn itself, unless it was cut off.


def _settings(body: Json) -> Json:
    return {name: value for name, value in body.items() if name not in _CHAT_FIELDS}


def _as_chat(prompt: list[int], sampled: list[int], entries: list[Json], text: str, finish_reason: str) -> Json:
    choice = {"message": {"content": text}, "finish_reason": finish_reason, "token_ids": sampled}
    choice |= {"logprobs": {"content": entries}} if len(entries) == len(sampled) else {}
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(sampled)}
    return {"choices": [choice], "prompt_token_ids": prompt, "usage": usage}
