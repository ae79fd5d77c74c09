"""What one server needs changed in a request, as learned from its refusals. Pure logic."""

from dataclasses import dataclass, replace

from llenvs_ray.policies.model.carried import STANDARD_CALL_FIELDS, STANDARD_MESSAGE_FIELDS
from llenvs_ray.policies.model.failures import Diagnosis
from llenvs_ray.policies.model.transport import Json

_NEWER_LIMIT = "max_completion_tokens"
"""OpenAI's reasoning models refuse `max_tokens`, and some other servers would pass over this name."""
_FILLERS = {"reasoning_content": " ", "content": "[no reply]"}
_WANTS = {
    "reasoning_content": (
        r"(missing|must include|requires?) (the |a )?reasoning content",
        r"reasoning content (\w+ ){0,5}(is missing|is required|must be passed)",
    ),
    "content": (r"(must not|cannot) be empty", r"non empty content|must be non empty", r"either content or tool calls"),
}


@dataclass(frozen=True)
class Dialect:
    without: frozenset[str] = frozenset()
    """Optional fields of the request that the server refuses."""
    not_carried: frozenset[str] = frozenset()
    """Fields of its earlier replies that it does not take back."""
    filled: frozenset[str] = frozenset()
    """Fields that it wants in every assistant message, even in a forced action or an empty reply."""
    has_newer_limit: bool = False

    def shape(self, request: Json) -> Json:
        shaped = {name: value for name, value in request.items() if name not in self.without}
        if self.has_newer_limit and "max_tokens" in shaped:
            shaped[_NEWER_LIMIT] = shaped.pop("max_tokens")
        if self.not_carried or self.filled:
            shaped["messages"] = [self._said(m) if m["role"] == "assistant" else m for m in request["messages"]]
        return shaped

    def after(self, refusal: Diagnosis, sent: Json, optional: frozenset[str]) -> "Dialect":
        """The dialect to try next. It equals this one where the refusal asks for no change that can be made."""
        if refusal.status not in (400, 403, 422):
            return self
        if "max_tokens" in sent and refusal.says("use max completion tokens"):
            return replace(self, has_newer_limit=True)
        if refusal.cause in ("overflow", "unparsable"):
            return self
        if refused := {name for name in optional if name in sent and refusal.names(name)}:
            return replace(self, without=self.without | refused)
        said = [message for message in sent["messages"] if message["role"] == "assistant"]
        if wanted := {name for name, phrases in _WANTS.items() if refusal.says(*phrases)}:
            return replace(self, filled=self.filled | {name for name in wanted if any(_lacks(m, name) for m in said)})
        carried = {name for message in said for name in message} - STANDARD_MESSAGE_FIELDS
        carried |= {name for m in said for call in m.get("tool_calls", ()) for name in call} - STANDARD_CALL_FIELDS
        return replace(self, not_carried=self.not_carried | set(filter(refusal.names, carried)))

    def _said(self, message: Json) -> Json:
        message = self._kept(message | {name: _FILLERS[name] for name in self.filled if _lacks(message, name)})
        return message | ({"tool_calls": list(map(self._kept, calls))} if (calls := message.get("tool_calls")) else {})

    def _kept(self, fields: Json) -> Json:
        return {name: value for name, value in fields.items() if name not in self.not_carried}


def _lacks(message: Json, name: str) -> bool:
    if name == "content":
        return not ((message["content"] or "").strip() or message.get("tool_calls"))
    return not message.get(name)
