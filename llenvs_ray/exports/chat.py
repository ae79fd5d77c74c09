"""Messages in the form that Hugging Face's chat templates take."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from llenvs_ray.core.records import Turn
from llenvs_ray.dataset.reader import Reader
from llenvs_ray.policies.conversation import PromptFormat
from llenvs_ray.policies.model.transport import Json

_THINKING = {"enable_thinking": True, "keep_past_thinking": True}
"""Without the first, some templates drop a reply's thinking. Without the second, some of LFM's render a prompt
differently once a reply follows it, and TRL then trains on the prompt from that point."""


class Chat:
    def __init__(self, reader: Reader) -> None:
        self._has_tools = reader.manifest.job.environment.params.tool_mode
        self._thinks = any(row["reasoning"] for row in reader.rows("steps", ("reasoning",)))
        self._is_json = self._has_tools or self._thinks
        """A struct gives every message every field, and templates take even a null one for a call or a thought."""
        self._type = pa.json_() if self._is_json else pa.struct({"role": pa.string(), "content": pa.string()})

    def columns(self, *names: str) -> dict[str, Any]:
        """Lists of messages under these names, and the columns of `settings` that this dataset needs."""
        tools = {"tools": pa.string()} if self._has_tools else {}
        switches = {"chat_template_kwargs": pa.struct(dict.fromkeys(_THINKING, pa.bool_()))} if self._thinks else {}
        return dict.fromkeys(names, pa.list_(self._type)) | tools | switches

    def encode(self, messages: Iterable[Json]) -> Any:
        """OpenAI's messages as an Arrow array, of which many rows can share slices."""
        if not self._is_json:
            return pa.array([(message["role"], message["content"] or "") for message in messages], self._type)
        names: dict[str, str] = {}
        return pa.array([json.dumps(_for_templates(each, names), ensure_ascii=False) for each in messages], self._type)


def settings(prompt_format: PromptFormat) -> Json:
    """What TRL passes to a chat template beside the messages."""
    return {
        "tools": json.dumps(prompt_format.tools) if prompt_format.tools else None,
        "chat_template_kwargs": _THINKING,
    }


def with_reasoning(message: Json, turn: Turn) -> Json:
    """The turn's message with the thinking that led to it, which a history may have left out."""
    reasoning = turn.calls[-1].reasoning if turn.calls else None
    return message | {"reasoning_content": reasoning} if reasoning else message


def _for_templates(message: Json, names: dict[str, str]) -> Json:
    """Notes the tool of each call in `names`, by its id. Fields that only one server knows are dropped."""
    made: Json = {"role": message["role"], "content": message["content"] or ""}
    if message["role"] == "tool":
        return made | {"tool_call_id": (call_id := message["tool_call_id"]), "name": names[call_id]}
    if calls := message.get("tool_calls"):
        made["tool_calls"] = [_call(call) for call in calls]
        names |= {call["id"]: call["function"]["name"] for call in calls}
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if reasoning and isinstance(reasoning, str):
        made["reasoning_content"] = reasoning
        if not (calls and made["content"]):  # gpt-oss reads this field, and refuses it beside a call that has text.
            made["thinking"] = reasoning
    return made


def _call(call: Json) -> Json:
    arguments = json.loads(call["function"]["arguments"], parse_int=_loadable_int)
    return {
        "id": call["id"],
        "type": "function",
        "function": {"name": call["function"]["name"], "arguments": arguments},
    }


def _loadable_int(digits: str) -> int | str:
    """One number of more than 64 bits would make `datasets` fail on the whole export."""
    return number if -(2**63) <= (number := int(digits)) < 2**63 else digits
