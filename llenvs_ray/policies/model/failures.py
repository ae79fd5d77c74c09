"""Why a request gave no reply. Pure logic.

The status decides first, and then the error's `code`, `type` and `param`. Many servers give one code to every refusal,
so their message is read last. A phrase in it counts only if the conversation does not have that phrase, because a
server can quote the prompt, and the policy's commands can put any text there.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

UNREACHABLE = 0
"""Stands for the status where no server took the request."""
CUT = 1
"""Stands for the status where a server took the request, but gave no whole and readable answer."""
TIMED_OUT = 2
"""Stands for the status where no answer came within `timeout_sec`."""

type Cause = Literal["absent", "transient", "wrong_job", "maybe_wrong_job", "overflow", "unparsable", "refused"]
"""`unparsable` is a reply that the model sampled and the server could not parse. `refused` is any other 4xx."""

_MESSAGE_CHARS = 2000
_OVERFLOW_CODES = {"context_length_exceeded", "exceed_context_size_error", "context_window_exceeded"}
_UNPARSABLE_CODES = {"tool_use_failed", "output_parse_failed", "harmonyerror"}
_NO_CREDIT_CODES = {"insufficient_quota", "billing_hard_limit_reached"}
_WRONG_JOB_CODES = {"model_not_found", "invalid_model", "invalid_api_key", "authentication_error", *_NO_CREDIT_CODES}

# These match text as `_words` gives it. A long phrase still counts where the conversation has only a short one.
_OVERFLOW = (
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
_UNPARSABLE = (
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
_WRONG_JOB = (
    r"model (\w+ ){0,8}?(does not exist|not found)",
    r"(invalid|unknown|not a valid|no such) model",
    r"is pinned to",
    r"provider not provided",
    r"api key (not valid|invalid)|(incorrect|invalid) api key",
    r"credit balance is too low|insufficient (quota|credit|balance)",
    r"requires enable auto tool choice|does not support tools",
)


@dataclass
class Failure(Exception):
    """One try that gave no reply. `text` is whole, and may hold a key."""

    status: int
    text: str
    retry_after: float | None = None

    def __str__(self) -> str:
        return self.text if self.status in (UNREACHABLE, CUT, TIMED_OUT) else f"{self.status} {self.text}"


class Diagnosis:
    """A failure, read beside the request that led to it."""

    def __init__(self, failure: Failure, request: dict[str, Any], insisted: Iterable[str] = ()) -> None:
        """`insisted` are fields of the request that the job asks for, and that a server may not know."""
        self.status, self._request, self._insisted = failure.status, request, insisted
        error = _error_in(failure.text)
        message = error["message"] if isinstance(error.get("message"), str) else ""
        self.param = error["param"] if isinstance(error.get("param"), str) else ""
        self._codes = {value.lower() for name in ("code", "type") if isinstance(value := error.get(name), str)}
        self._message = _words(message[:_MESSAGE_CHARS])
        if self._message.count(" ") < 4 and self.says("^.+$"):  # Some gateways give the code as the whole message.
            self._codes.add(message.lower())

    @cached_property
    def cause(self) -> Cause:
        status = self.status
        if status in (UNREACHABLE, 502, 503):
            return "absent"
        if status in (401, 402, 404, 405, 407) or 300 <= status < 400:
            return "wrong_job"
        if status == 429 and self._codes & _NO_CREDIT_CODES:
            return "wrong_job"
        if status in (CUT, TIMED_OUT, 408, 409, 425, 429):
            return "transient"
        if status == 403:  # A firewall or a moderator also gives this, for what a prompt holds.
            return "maybe_wrong_job"
        if self._codes & _OVERFLOW_CODES or self.param == "input_tokens":
            return "overflow"
        if self._codes & _UNPARSABLE_CODES:
            return "unparsable"
        if status >= 500:
            return "unparsable" if self.says(*_UNPARSABLE) else "transient"
        if self._codes & _WRONG_JOB_CODES:
            return "wrong_job"
        return self._cause_of_refusal()

    def says(self, *patterns: str) -> bool:
        """Whether the message has such a phrase in the server's own words."""
        found = (match[0] for pattern in patterns for match in re.finditer(pattern, self._message))
        return any(phrase.strip() not in self._conversation for phrase in found)

    def names(self, field: str) -> bool:
        """Whether the error is about this field of the request, or of one of its messages."""
        phrase = rf"\b{re.escape(_words(field))}\b"
        with_next_word = rf"{phrase} (is|are) (not|unsupported|missing)"
        return bool(re.search(phrase, _words(self.param))) or self.says(phrase, with_next_word)

    def _cause_of_refusal(self) -> Cause:
        if self._codes & {"content_filter", "content_policy_violation", "invalid_prompt"}:
            return "refused"
        if not self.param.startswith("messages") and self.says(*_UNPARSABLE):
            return "unparsable"
        if self.says(*_OVERFLOW):
            return "overflow"
        is_of_a_setting = self.param != "messages" and self.param in self._request
        is_suspect = is_of_a_setting or self.says(*_WRONG_JOB) or any(map(self.names, self._insisted))
        return "maybe_wrong_job" if is_suspect else "refused"

    @cached_property
    def _conversation(self) -> str:
        return _words(" ".join(_texts(self._request["messages"])))


def _error_in(text: str) -> dict[str, Any]:
    """The error's own fields, from the shapes of OpenAI, Anthropic, Google, vLLM, Ollama and FastAPI."""
    body: Any = text
    with suppress(ValueError, RecursionError):
        body = json.loads(text)
    match body[0] if isinstance(body, list) and body else body:
        case {"error": {"metadata": {"raw": str(relayed)}}}:  # OpenRouter passes on a provider's error.
            return _error_in(relayed)
        case {"error": dict(error)} | {"detail": dict(error)}:
            return error
        case {"detail": [{"loc": [*place], "msg": str(message)}, *_]} | {
            "message": {"detail": [{"loc": [*place], "msg": str(message)}, *_]}
        }:
            return {"message": message, "param": ".".join(p for p in place if isinstance(p, str) and p != "body")}
        case {"message": str()} as error:
            return dict(error)
        case {"error": str(message)} | {"detail": str(message)} | str(message):
            return {"message": message}
    return {}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _words(text: str) -> str:
    """In lower case, and without the punctuation and escapes that quoting can change."""
    return re.sub(r"(?:\\+[nrt]|[\W_])+", " ", text).lower().strip()
