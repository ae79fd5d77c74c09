"""Parses a chat completion. Token ids and logprobs are taken from the server, and no text is tokenised here.

Everything that is stored of a reply passes through this module, which cleans or rejects any value that a dataset could
not hold.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt, ValidationError

from llenvs_ray.core.records import ModelCall, ToolCall, Turn
from llenvs_ray.policies.model.echoed_fields import STANDARD_CALL_FIELDS, STANDARD_MESSAGE_FIELDS, nonstandard_fields
from llenvs_ray.policies.model.failures import BAD_RESPONSE, RequestError
from llenvs_ray.policies.model.transport import Json

type Redact = Callable[[str], str]
CUT_OFF, FILTERED, UNPARSABLE = "length", "content_filter", "unparsable"
"""The `finish_reason` that is stored for a reply that must not be run, whatever name the server used for it."""
REJECTION_NOTICES: dict[str | None, str] = {
    CUT_OFF: "[Your reply was cut off at its length limit, and nothing was run.]",
    FILTERED: "[Your reply was withheld by a content filter, and nothing was run.]",
    UNPARSABLE: "[The server could not read your reply, and nothing was run. Check its form, and try again.]",
}
"""What the model is told after such a reply. No part of the reply is run, because half a command can do harm that the
whole command would not."""

_REJECTED_FINISH_REASONS = {
    UNPARSABLE: re.compile(r"malformed"),
    CUT_OFF: re.compile(r"length|max_\w*tokens|context_window|repetition"),
    FILTERED: re.compile(r"filter|safety|refusal|recitation|sensitive|prohibited|blocklist|guardrail"),
}
_SERVER_ABORTED = re.compile(r"abort|error|cancel|insufficient_system_resource")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_DEPTH = 50
MAX_TOKEN_NUMBER = 2**31
"""No real token count or token id is this large, and sums of smaller numbers fit into a dataset's columns."""
_TokenCount = Annotated[int, Field(ge=0, lt=MAX_TOKEN_NUMBER)]
_Ids = list[StrictInt] | None
_FinishReason = Annotated[str, Field(pattern="^[ -~]{0,200}$")] | None


class _Function(BaseModel):
    name: str | None = None
    arguments: Any = None


class _ToolCall(BaseModel):
    id: str | int | None = None
    function: _Function


class _Message(BaseModel):
    content: str | list[str | dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _NativeFinishReason(BaseModel):
    native_finish_reason: _FinishReason = None
    """The provider's own finish reason, which a gateway keeps here when it substitutes one of OpenAI's."""


class _Choice(_NativeFinishReason):
    message: dict[str, Any] | None = None
    finish_reason: _FinishReason = None
    provider_specific_fields: _NativeFinishReason | None = None
    logprobs: Any = None
    prompt_token_ids: _Ids = None
    """SGLang returns the prompt's token ids here, in the choice."""
    token_ids: _Ids = None
    response_token_ids: _Ids = None


class _Usage(BaseModel):
    prompt_tokens: _TokenCount | None = None
    completion_tokens: _TokenCount | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None
    prompt_token_ids: _Ids = None
    """vLLM returns the prompt's token ids here, at the top level."""


@dataclass(frozen=True)
class ModelReply:
    """A model's reply: its text, its tool calls, and the record of the request that is stored with the turn."""

    text: str
    tool_calls: tuple[ToolCall, ...]
    call: ModelCall
    echoed_fields: Json = field(default_factory=dict)
    """The non-standard fields that later requests send back to the server with this reply."""

    @property
    def tokens(self) -> int | None:
        """The tokens in the prompt and the completion together, or None if the server reported no usage."""
        prompt, completion = self.call.prompt_tokens, self.call.completion_tokens
        return None if prompt is None or completion is None else prompt + completion


def parse_reply(response: Any, turns: Sequence[Turn], max_tokens: int | None, redact: Redact) -> ModelReply:
    """Parse a server's response. `turns` is the history so far, and `max_tokens` the limit that the request set.

    Raises `RequestError` if the response is unusable through the server's fault. A bad reply that the model sampled is
    returned, because it counts as the policy's action.
    """
    try:
        completion = _Completion.model_validate(response)
        choice, usage = completion.choices[0], completion.usage or _Usage()
        fields, raw_usage = _clean(choice.message or {}, redact), _clean(response.get("usage"), redact)
        message = _Message.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        location = ".".join(map(str, problem["loc"])) or "the reply"
        raise RequestError(
            BAD_RESPONSE, f"its reply is not a chat completion: {location}: {problem['msg']}, in {response!r}"
        ) from None
    except RecursionError:
        raise RequestError(BAD_RESPONSE, "its reply is nested too deeply") from None
    text, reasoning, refusal = _split_message(message, fields)
    # The last operand keeps an empty list of ids apart from a server that gave none.
    ids = choice.token_ids or choice.response_token_ids or choice.token_ids
    entries = _logprob_entries(choice.logprobs)
    n_sampled = usage.completion_tokens or len(ids or entries)
    # Some servers do not count reasoning toward the limit, so a complete reply with reasoning can exceed it.
    is_at_limit = bool(max_tokens and (n_sampled == max_tokens or (n_sampled > max_tokens and not reasoning)))
    finish_reason = _finish_reason(choice, FILTERED if refusal and not text else CUT_OFF if is_at_limit else None)
    if not (text or reasoning or message.tool_calls or n_sampled or finish_reason in _REJECTED_FINISH_REASONS):
        raise RequestError(BAD_RESPONSE, "its reply is empty")
    call = ModelCall(
        completion_token_ids=None if ids is None else tuple(ids),
        logprobs=_logprobs(entries),
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        usage=json.dumps(raw_usage) if completion.usage else None,
        finish_reason=redact(finish_reason),
        reasoning=reasoning or None,
    )
    if prompt := completion.prompt_token_ids or choice.prompt_token_ids:
        call = with_prompt_ids(call, prompt, context_token_ids(turns))
    # The reused part of the prompt was checked at earlier steps.
    for stored in filter(None, (call.prompt_token_ids, ids)):
        if min(stored) < 0 or max(stored) >= MAX_TOKEN_NUMBER:
            raise RequestError(BAD_RESPONSE, "its reply has a token id that is out of range")
    echoed_fields = nonstandard_fields(fields, STANDARD_MESSAGE_FIELDS)
    # The tool calls are dropped, so drop the signatures too: they are only valid beside their calls.
    if finish_reason in _REJECTED_FINISH_REASONS:
        return ModelReply(text or refusal, (), call, {k: v for k, v in echoed_fields.items() if isinstance(v, str)})
    if any(call_fields := [nonstandard_fields(each, STANDARD_CALL_FIELDS) for each in fields.get("tool_calls") or ()]):
        echoed_fields["tool_calls"] = call_fields
    calls = [
        ToolCall(
            str(each.id or f"call_{len(turns)}_{n}"), each.function.name or "", _parse_arguments(each.function, redact)
        )
        for n, each in enumerate(message.tool_calls or ())
    ]
    return ModelReply(text, tuple(calls), call, echoed_fields)


def context_token_ids(turns: Sequence[Turn]) -> list[int]:
    """Rebuild the token ids of the prompt and completion of the latest action that has token ids."""
    context: list[int] = []
    for turn in turns:
        if turn.calls and (call := turn.calls[-1]).prompt_token_ids is not None:
            context[call.prompt_reused :] = call.prompt_token_ids + (call.completion_token_ids or ())
    return context


def mark_context_rewritten(call: ModelCall) -> ModelCall:
    """Mark a call whose prompt does not continue the previous one. This is for calls with no token ids to show that."""
    return replace(call, prompt_extends=False) if call.prompt_extends is None else call


def with_prompt_ids(call: ModelCall, prompt: list[int], context: list[int]) -> ModelCall:
    """Store a prompt's token ids in `call`, leaving out the prefix that the prompt shares with `context`."""
    shared = min(len(prompt), len(context))
    if prompt[:shared] != context[:shared]:
        shared = next(index for index in range(shared) if prompt[index] != context[index])
    extends = shared == len(context) if context else None
    return replace(call, prompt_reused=shared, prompt_token_ids=tuple(prompt[shared:]), prompt_extends=extends)


def _clean(value: Any, redact: Redact, depth: int = 0) -> Any:
    """Convert a value to standard JSON, redacting API keys and replacing lone surrogates, which UTF-8 cannot hold."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    match value:
        case str():
            return redact(value if value.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value))
        case dict():
            return {_clean(str(name), redact): _clean(item, redact, depth + 1) for name, item in value.items()}
        case list() | tuple():
            return [_clean(item, redact, depth + 1) for item in value]
        case float():
            return value if math.isfinite(value) else None
    return value if isinstance(value, int | None) else _clean(str(value), redact)


def _split_message(message: _Message, fields: Json) -> tuple[str, str, str]:
    """Return the message's answer, reasoning and refusal.

    Each can be a field of the message or a part of its content.
    """
    parts = [message.content] if isinstance(message.content, str) else message.content or []

    def of_type(*kinds: str) -> str:
        return _text_in([p for p in parts if (p.get("type", "text") if isinstance(p, dict) else "text") in kinds])

    reasoning_fields = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
    reasoning = next(filter(None, (_text_in(fields.get(name)) for name in reasoning_fields)), "")
    refusal = message.refusal or of_type("refusal")
    return of_type("text", "output_text"), reasoning or of_type("thinking", "reasoning"), refusal


def _text_in(value: object) -> str:
    if isinstance(value, dict):
        value = [value.get(name) for name in ("text", "thinking", "reasoning", "summary", "refusal", "content")]
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    return value if isinstance(value, str) else ""


def _finish_reason(choice: _Choice, inferred: str | None) -> str:
    """Map the server's finish reason to the one that is stored.

    `inferred` is the reason that the reply itself suggests. It overrides an ordinary reason, because a server that
    parsed a tool call out of a truncated reply reports `tool_calls`.
    """
    provider_fields = choice.provider_specific_fields or _NativeFinishReason()
    native = choice.native_finish_reason or provider_fields.native_finish_reason
    reported = f"{choice.finish_reason or ''} {native or ''}".lower()
    for name, pattern in _REJECTED_FINISH_REASONS.items():
        if pattern.search(reported):
            return name
    if _SERVER_ABORTED.search(reported):
        raise RequestError(BAD_RESPONSE, f"its reply ended with `{native or choice.finish_reason}`")
    return inferred or choice.finish_reason or "unknown"


def _logprob_entries(logprobs: Any) -> list[Any]:
    content = logprobs.get("content") if isinstance(logprobs, dict) else None
    return content if isinstance(content, list) else []


def _logprobs(entries: list[Any]) -> tuple[float, ...] | None:
    """Return the logprobs, or None unless every token has a finite one. A trainer can use neither a gap nor a guess."""
    try:
        numbers = tuple(float(entry["logprob"]) for entry in entries)
    except (TypeError, ValueError, LookupError, OverflowError):
        return None
    return numbers if numbers and all(map(math.isfinite, numbers)) else None


def _parse_arguments(function: _Function, redact: Redact) -> dict[str, Any]:
    """Parse a tool call's arguments.

    Anything but a JSON object becomes an argument that no tool accepts, so the model gets an error and can try again.
    """
    text = function.arguments if isinstance(function.arguments, str) else json.dumps(function.arguments or {})
    try:
        if isinstance(parsed := json.loads(text or "{}"), dict):
            json.dumps(parsed, allow_nan=False)
            return dict(_clean(parsed, redact))
    except (ValueError, RecursionError):
        pass
    return {"unparsed_arguments": text}
