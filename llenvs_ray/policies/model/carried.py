"""The fields of a reply that its server may want back in the history, such as reasoning and thought signatures.

They are kept in the turn's memory, so a branch, and an action that is forced again, send what the original sent.
"""

import json

from llenvs_ray.core.records import Turn
from llenvs_ray.policies.base import recall
from llenvs_ray.policies.model.transport import Json

STANDARD_MESSAGE_FIELDS = frozenset(
    {"role", "content", "tool_calls", "refusal", "annotations", "audio", "images", "function_call", "name"}
)
STANDARD_CALL_FIELDS = frozenset({"id", "type", "function", "index"})
_KIND = "carried"


def extras(fields: Json, standard: frozenset[str]) -> Json:
    """Those of a message or a call that are not standard and hold something. An empty text counts as something."""
    return {name: value for name, value in fields.items() if name not in standard and _holds_something(value)}


def remembered(carried: Json, memory: str | None = None) -> str | None:
    """A turn's memory, with a reply's carried fields added. Those of its calls are a list under `tool_calls`."""
    return json.dumps(json.loads(memory or "{}") | {_KIND: carried}) if carried else memory


def with_carried(message: Json, turn: Turn) -> Json:
    """The turn's assistant message, as it is sent back."""
    if not (turn.memory and (carried := recall(turn, _KIND))):
        return message
    of_calls = carried.pop("tool_calls", None)
    if of_calls and (calls := message.get("tool_calls")):
        carried["tool_calls"] = [call | own for call, own in zip(calls, of_calls, strict=True)]
    return message | dict(carried)


def _holds_something(value: object) -> bool:
    return any(map(_holds_something, value.values())) if isinstance(value, dict) else value not in (None, [])
