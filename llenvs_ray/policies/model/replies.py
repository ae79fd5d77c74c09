"""Reads a chat completion. Token ids and logprobs are the server's own, and no text is ever tokenised here.

All that is kept of a reply passes through this module, which lets no value through that a dataset could not store.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt, ValidationError

from llenvs_ray.core.records import ModelCall, ToolCall, Turn
from llenvs_ray.policies.model.carried import STANDARD_CALL_FIELDS, STANDARD_MESSAGE_FIELDS, extras
from llenvs_ray.policies.model.failures import CUT, Failure
from llenvs_ray.policies.model.transport import Json

type Redact = Callable[[str], str]
CUT_OFF, FILTERED, UNPARSABLE = "length", "content_filter", "unparsable"
"""The stored `finish_reason` of a reply that must not run, whatever its server calls that."""
COMPLAINTS: dict[str | None, str] = {
    CUT_OFF: "[Your reply was cut off at its length limit, and nothing was run.]",
    FILTERED: "[Your reply was withheld by a content filter, and nothing was run.]",
    UNPARSABLE: "[The server could not read your reply, and nothing was run. Check its form, and try again.]",
}
"""What the model is told of such a reply. None of it runs, because half a command can do what the whole would not."""

_FINISH_REASONS = {
    UNPARSABLE: re.compile(r"malformed"),
    CUT_OFF: re.compile(r"length|max_\w*tokens|context_window|repetition"),
    FILTERED: re.compile(r"filter|safety|refusal|recitation|sensitive|prohibited|blocklist|guardrail"),
}
_NEVER_FINISHED = re.compile(r"abort|error|cancel|insufficient_system_resource")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_DEPTH = 50
MAX_NUMBER = 2**31
"""No count of tokens and no token id is so large, and sums of smaller ones fit into a dataset's columns."""
_Count = Annotated[int, Field(ge=0, lt=MAX_NUMBER)]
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


class _Native(BaseModel):
    native_finish_reason: _FinishReason = None
    """What the provider said, where a gateway has put one of OpenAI's reasons in its place."""


class _Choice(_Native):
    message: dict[str, Any] | None = None
    finish_reason: _FinishReason = None
    provider_specific_fields: _Native | None = None
    logprobs: Any = None
    prompt_token_ids: _Ids = None
    """SGLang's place for them."""
    token_ids: _Ids = None
    response_token_ids: _Ids = None


class _Usage(BaseModel):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None
    prompt_token_ids: _Ids = None
    """vLLM's place for them."""


@dataclass(frozen=True)
class Reply:
    text: str
    tool_calls: tuple[ToolCall, ...]
    call: ModelCall
    carried: Json = field(default_factory=dict)
    """What goes back to the server with this reply in later requests."""

    @property
    def tokens(self) -> int | None:
        prompt, completion = self.call.prompt_tokens, self.call.completion_tokens
        return None if prompt is None or completion is None else prompt + completion


def read_reply(answer: Any, turns: Sequence[Turn], max_tokens: int | None, redact: Redact) -> Reply:
    """Raises `Failure` for one that is the server's fault, and not something that the model sampled."""
    try:
        completion = _Completion.model_validate(answer)
        choice, usage = completion.choices[0], completion.usage or _Usage()
        fields, stated_usage = _clean(choice.message or {}, redact), _clean(answer.get("usage"), redact)
        message = _Message.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the reply"
        raise Failure(CUT, f"its reply is no chat completion: {place}: {problem['msg']}, in {answer!r}") from None
    except RecursionError:
        raise Failure(CUT, "its reply is nested too deeply") from None
    text, reasoning, refusal = _texts(message, fields)
    ids, scores = choice.token_ids or choice.response_token_ids or choice.token_ids, _scores(choice.logprobs)
    sampled = usage.completion_tokens or len(ids or scores)
    # Some servers count reasoning on top of the limit, so a whole reply of theirs can be longer than it.
    is_at_limit = bool(max_tokens and (sampled == max_tokens or (sampled > max_tokens and not reasoning)))
    finish_reason = _finish_reason(choice, FILTERED if refusal and not text else CUT_OFF if is_at_limit else None)
    if not (text or reasoning or message.tool_calls or sampled or finish_reason in _FINISH_REASONS):
        raise Failure(CUT, "its reply is empty")
    call = ModelCall(
        completion_token_ids=None if ids is None else tuple(ids),
        logprobs=_logprobs(scores),
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        usage=json.dumps(stated_usage) if completion.usage else None,
        finish_reason=redact(finish_reason),
        reasoning=reasoning or None,
    )
    if prompt := completion.prompt_token_ids or choice.prompt_token_ids:
        call = with_prompt(call, prompt, context_after(turns))
    for stored in filter(None, (call.prompt_token_ids, ids)):  # The rest of the prompt was checked at earlier steps.
        if min(stored) < 0 or max(stored) >= MAX_NUMBER:
            raise Failure(CUT, "its reply has a token id that is out of range")
    carried = extras(fields, STANDARD_MESSAGE_FIELDS)
    if finish_reason in _FINISH_REASONS:  # A signature is only valid beside the calls that it was given with.
        return Reply(text or refusal, (), call, {k: v for k, v in carried.items() if isinstance(v, str)})
    if any(of_calls := [extras(each, STANDARD_CALL_FIELDS) for each in fields.get("tool_calls") or ()]):
        carried["tool_calls"] = of_calls
    calls = [
        ToolCall(str(each.id or f"call_{len(turns)}_{n}"), each.function.name or "", _arguments(each.function, redact))
        for n, each in enumerate(message.tool_calls or ())
    ]
    return Reply(text, tuple(calls), call, carried)


def context_after(turns: Sequence[Turn]) -> list[int]:
    """The ids of the prompt and the completion of the newest action that has any."""
    context: list[int] = []
    for turn in turns:
        if turn.calls and (call := turn.calls[-1]).prompt_token_ids is not None:
            context[call.prompt_reused :] = call.prompt_token_ids + (call.completion_token_ids or ())
    return context


def rewritten(call: ModelCall) -> ModelCall:
    """Of a request whose messages do not go on from the last one's. That can be told without token ids too."""
    return replace(call, prompt_extends=False) if call.prompt_extends is None else call


def with_prompt(call: ModelCall, prompt: list[int], context: list[int]) -> ModelCall:
    shared = min(len(prompt), len(context))
    if prompt[:shared] != context[:shared]:
        shared = next(place for place in range(shared) if prompt[place] != context[place])
    extends = shared == len(context) if context else None
    return replace(call, prompt_reused=shared, prompt_token_ids=tuple(prompt[shared:]), prompt_extends=extends)


def _clean(value: Any, redact: Redact, depth: int = 0) -> Any:
    """The value as standard JSON, without keys and without halves of surrogate pairs, which UTF-8 cannot hold."""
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


def _texts(message: _Message, fields: Json) -> tuple[str, str, str]:
    """The answer, the reasoning and the refusal. Each can be a field of the message, or a part of its content."""
    parts = [message.content] if isinstance(message.content, str) else message.content or []

    def of_type(*kinds: str) -> str:
        return _text_in([p for p in parts if (p.get("type", "text") if isinstance(p, dict) else "text") in kinds])

    places = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
    reasoning = next(filter(None, (_text_in(fields.get(name)) for name in places)), "")
    refusal = message.refusal or of_type("refusal")
    return of_type("text", "output_text"), reasoning or of_type("thinking", "reasoning"), refusal


def _text_in(value: object) -> str:
    if isinstance(value, dict):
        value = [value.get(name) for name in ("text", "thinking", "reasoning", "summary", "refusal", "content")]
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    return value if isinstance(value, str) else ""


def _finish_reason(choice: _Choice, evident: str | None) -> str:
    """`evident` is what the reply itself shows. A server that parsed a call out of half a reply says `tool_calls`."""
    native = choice.native_finish_reason or (choice.provider_specific_fields or _Native()).native_finish_reason
    stated = f"{choice.finish_reason or ''} {native or ''}".strip()
    if known := next((name for name, pattern in _FINISH_REASONS.items() if pattern.search(stated.lower())), None):
        return known
    if _NEVER_FINISHED.search(stated.lower()):
        raise Failure(CUT, f"its reply ended with `{native or choice.finish_reason}`")
    return evident or choice.finish_reason or "unknown"


def _scores(logprobs: Any) -> list[Any]:
    content = logprobs.get("content") if isinstance(logprobs, dict) else None
    return content if isinstance(content, list) else []


def _logprobs(scores: list[Any]) -> tuple[float, ...] | None:
    """None unless every token has a number, because a trainer can use neither a gap nor a guess."""
    try:
        numbers = tuple(float(score["logprob"]) for score in scores)
    except (TypeError, ValueError, LookupError, OverflowError):
        return None
    return numbers if numbers and all(map(math.isfinite, numbers)) else None


def _arguments(function: _Function, redact: Redact) -> dict[str, Any]:
    """What is no JSON object becomes an argument that no tool takes, so the model is told and can try again."""
    text = function.arguments if isinstance(function.arguments, str) else json.dumps(function.arguments or {})
    try:
        if isinstance(parsed := json.loads(text or "{}"), dict):
            json.dumps(parsed, allow_nan=False)
            return dict(_clean(parsed, redact))
    except (ValueError, RecursionError):
        pass
    return {"unparsed_arguments": text}
