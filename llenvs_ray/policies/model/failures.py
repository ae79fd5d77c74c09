"""Classifies why a request to a model server got no reply. The code here does no I/O.

The HTTP status is checked first, and then the error's `code`, `type` and `param`. Many servers use one code for every
rejection, so the error's message is read as a last resort. A phrase in the message counts only if the conversation does
not contain it too, because a server can quote the prompt, and the policy's commands can put any text there.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

UNREACHABLE = 0
"""Used in place of an HTTP status when no server accepted the request."""
BAD_RESPONSE = 1
"""Used in place of an HTTP status when a server accepted the request, but its response was incomplete or unreadable."""
TIMED_OUT = 2
"""Used in place of an HTTP status when no response came within `timeout_sec`."""

type FailureCause = Literal["absent", "transient", "wrong_job", "maybe_wrong_job", "overflow", "unparsable", "refused"]
"""Why a request failed.

- `absent`: the server is down or cannot be reached.
- `transient`: the failure may pass, so the request is retried.
- `wrong_job`: a setting of the job is wrong, such as the key or the model's name.
- `maybe_wrong_job`: either a setting or the conversation is at fault. A ping tells which.
- `overflow`: the prompt does not fit into the model's context.
- `unparsable`: the model sampled a reply that the server could not parse.
- `refused`: any other 4xx status.
"""

_MESSAGE_CHARS = 2000
_OVERFLOW_CODES = {"context_length_exceeded", "exceed_context_size_error", "context_window_exceeded"}
_UNPARSABLE_CODES = {"tool_use_failed", "output_parse_failed", "harmonyerror"}
_NO_CREDIT_CODES = {"insufficient_quota", "billing_hard_limit_reached"}
_WRONG_JOB_CODES = {"model_not_found", "invalid_model", "invalid_api_key", "authentication_error", *_NO_CREDIT_CODES}

# These patterns match text that `_normalize` has processed. The long ones come in addition to the short ones, because a
# long phrase still counts when the conversation happens to contain a short one.
_OVERFLOW_PHRASES = (
    r"maximum context length is \d+",
    r"(\d+ tokens )?(is longer than|exceed\w*) (the |this )?(model s |available |maximum )*context",
    r"exceeds? (the )?(model s )?(max\w* |allowed )+(model |input |prompt |sequence )?(len|number of tokens)",
    r"context (length|window|size|limit) ((is|of) \d+ tokens|(is |was |has been )?exceeded)",
    r"context ?(length|window|size|limit)",
    r"maximum (context|model|allowed input|input|prompt) length",
    r"max model len",
    r"(prompt|input) is too long( \d+)?",
    r"longer than the model",
    r"tokens max new tokens must be",
    r"max tokens must be at least 1 got",
)
_UNPARSABLE_PHRASES = (
    r"(fail\w*|error|unable|cannot|could not) (to |while )?pars\w+ (\w+ ){0,3}(tool|function) ?calls?",
    r"(tool|function) ?call pars\w+ (fail|error)",
    r"(fail\w*|unable|cannot|could not) (to )?parse (the )?(model|model s|sampled|generated) (output|response)",
    r"malformed (tool|function) ?call",
    r"failed to parse input at pos \d+",
    r"model produced output that does not match",
    r"unexpected tokens remaining in message header",
    r"while expecting start token \d+",
    r"^xml syntax error on line",
)
_WRONG_JOB_PHRASES = (
    r"model (\w+ ){0,8}?(does not exist|not found)",
    r"(invalid|unknown|not a valid|no such) model",
    r"is pinned to",
    r"provider not provided",
    r"api key (not valid|invalid)|(incorrect|invalid) api key",
    r"credit balance is too low|insufficient (quota|credit|balance)",
    r"requires enable auto tool choice|does not support tools",
)


@dataclass
class RequestError(Exception):
    """One attempt at a request got no reply. `text` is the unredacted error, and so may contain an API key."""

    status: int
    text: str
    retry_after: float | None = None

    def __str__(self) -> str:
        return self.text if self.status in (UNREACHABLE, BAD_RESPONSE, TIMED_OUT) else f"{self.status} {self.text}"


class Diagnosis:
    """Interprets a failure in the light of the request that led to it."""

    def __init__(self, failure: RequestError, request: dict[str, Any], required_fields: Iterable[str] = ()) -> None:
        """`required_fields` are the request fields that the job needs, and that a server may not recognise."""
        self.status, self._request, self._required_fields = failure.status, request, required_fields
        error = _parse_error_body(failure.text)
        message = error["message"] if isinstance(error.get("message"), str) else ""
        self.param = error["param"] if isinstance(error.get("param"), str) else ""
        self._codes = {value.lower() for name in ("code", "type") if isinstance(value := error.get(name), str)}
        self._message = _normalize(message[:_MESSAGE_CHARS])
        if self._message.count(" ") < 4 and self.message_matches(
            "^.+$"
        ):  # Some gateways give the code as the whole message.
            self._codes.add(message.lower())

    @cached_property
    def cause(self) -> FailureCause:
        status = self.status
        if status in (UNREACHABLE, 502, 503):
            return "absent"
        if status in (401, 402, 404, 405, 407) or 300 <= status < 400:
            return "wrong_job"
        if status == 429 and self._codes & _NO_CREDIT_CODES:
            return "wrong_job"
        if status in (BAD_RESPONSE, TIMED_OUT, 408, 409, 425, 429):
            return "transient"
        if status == 403:  # A firewall or a content filter also returns 403, because of what a prompt contains.
            return "maybe_wrong_job"
        if self._codes & _OVERFLOW_CODES or self.param == "input_tokens":
            return "overflow"
        if self._codes & _UNPARSABLE_CODES:
            return "unparsable"
        if status >= 500:
            return "unparsable" if self.message_matches(*_UNPARSABLE_PHRASES) else "transient"
        if self._codes & _WRONG_JOB_CODES:
            return "wrong_job"
        return self._cause_of_refusal()

    def message_matches(self, *patterns: str) -> bool:
        """Whether a pattern matches a phrase of the error message that is not quoted from the conversation."""
        found = (match[0] for pattern in patterns for match in re.finditer(pattern, self._message))
        return any(phrase.strip() not in self._conversation for phrase in found)

    def is_about(self, field: str) -> bool:
        """Whether the error is about this field of the request, or about this field of one of its messages."""
        phrase = rf"\b{re.escape(_normalize(field))}\b"
        with_next_word = rf"{phrase} (is|are) (not|unsupported|missing)"
        return bool(re.search(phrase, _normalize(self.param))) or self.message_matches(phrase, with_next_word)

    def _cause_of_refusal(self) -> FailureCause:
        if self._codes & {"content_filter", "content_policy_violation", "invalid_prompt"}:
            return "refused"
        if not self.param.startswith("messages") and self.message_matches(*_UNPARSABLE_PHRASES):
            return "unparsable"
        if self.message_matches(*_OVERFLOW_PHRASES):
            return "overflow"
        is_about_a_setting = self.param != "messages" and self.param in self._request
        is_suspect = (
            is_about_a_setting
            or self.message_matches(*_WRONG_JOB_PHRASES)
            or any(map(self.is_about, self._required_fields))
        )
        return "maybe_wrong_job" if is_suspect else "refused"

    @cached_property
    def _conversation(self) -> str:
        return _normalize(" ".join(_strings_in(self._request["messages"])))


def _parse_error_body(text: str) -> dict[str, Any]:
    """Extract an error's fields from a body in the format of OpenAI, Anthropic, Google, vLLM, Ollama or FastAPI."""
    body: Any = text
    with suppress(ValueError, RecursionError):
        body = json.loads(text)
    match body[0] if isinstance(body, list) and body else body:
        case {"error": {"metadata": {"raw": str(relayed)}}}:  # OpenRouter passes on a provider's error.
            return _parse_error_body(relayed)
        case {"error": dict(error)} | {"detail": dict(error)}:
            return error
        case {"detail": [{"loc": [*location], "msg": str(message)}, *_]} | {
            "message": {"detail": [{"loc": [*location], "msg": str(message)}, *_]}
        }:
            return {"message": message, "param": ".".join(p for p in location if isinstance(p, str) and p != "body")}
        case {"message": str()} as error:
            return dict(error)
        case {"error": str(message)} | {"detail": str(message)} | str(message):
            return {"message": message}
    return {}


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def _normalize(text: str) -> str:
    """Lower-case the text, and replace punctuation and escapes by spaces, because quoting a text can change those."""
    return re.sub(r"(?:\\+[nrt]|[\W_])+", " ", text).lower().strip()
