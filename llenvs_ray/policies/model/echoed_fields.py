"""Keeps the non-standard fields of a reply that its server may expect back, such as reasoning and signatures.

These "echoed" fields are kept in the turn's memory. A branch, or a rollout that repeats the action, therefore sends the
same history as the original rollout did.
"""

import json

from llenvs_ray.core.records import Turn
from llenvs_ray.policies.decisions import read_memory
from llenvs_ray.policies.model.transport import Json

STANDARD_MESSAGE_FIELDS = frozenset(
    {"role", "content", "tool_calls", "refusal", "annotations", "audio", "images", "function_call", "name"}
)
STANDARD_CALL_FIELDS = frozenset({"id", "type", "function", "index"})
_MEMORY_KEY = "carried"


def nonstandard_fields(fields: Json, standard: frozenset[str]) -> Json:
    """Return the fields of a message or tool call that are not in `standard` and have content.

    An empty string counts as content. None, an empty list and a dict without content do not.
    """
    return {name: value for name, value in fields.items() if name not in standard and _has_content(value)}


def add_to_memory(echoed: Json, memory: str | None = None) -> str | None:
    """Add a reply's echoed fields to a turn's memory, which is JSON.

    The fields of the reply's tool calls are a list under the key `tool_calls`, with one item for each call.
    """
    return json.dumps(json.loads(memory or "{}") | {_MEMORY_KEY: echoed}) if echoed else memory


def with_echoed_fields(message: Json, turn: Turn) -> Json:
    """Return the turn's assistant message with its echoed fields restored, ready to be sent back to the server."""
    if not (turn.memory and (echoed := read_memory(turn, _MEMORY_KEY))):
        return message
    call_fields = echoed.pop("tool_calls", None)
    if call_fields and (calls := message.get("tool_calls")):
        echoed["tool_calls"] = [call | fields_of_call for call, fields_of_call in zip(calls, call_fields, strict=True)]
    return message | dict(echoed)


def _has_content(value: object) -> bool:
    return any(map(_has_content, value.values())) if isinstance(value, dict) else value not in (None, [])
