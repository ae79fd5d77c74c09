"""The four tools of tool mode, and the JSON text in which an action's calls are stored.

The docstrings of the `Arguments` classes are the tool descriptions that the model reads.
"""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from llenvs_ray.core.errors import JobError
from llenvs_ray.core.records import ToolCall, ToolDefinition
from llenvs_ray.sandbox.actions.commands import MAX_COMMAND_BYTES

MAX_CALLS = 100
MAX_WRITE_BYTES = MAX_COMMAND_BYTES
_MAX_PATH_BYTES = 4095


def _path(path: str) -> str:
    if "\0" in path or len(path.encode()) > _MAX_PATH_BYTES:
        raise ValueError(f"should hold no NUL character and {_MAX_PATH_BYTES} bytes at most")
    # The prefix keeps programs from reading the path as an option.
    return path if path.startswith("/") else f"./{path}"


def _content(content: str) -> str:
    if len(content.encode()) > MAX_WRITE_BYTES:
        raise ValueError(f"can be {MAX_WRITE_BYTES} bytes at most")
    return content


_Path = Annotated[str, Field(min_length=1), AfterValidator(_path)]


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True)


class ExecuteCommand(Arguments):
    """Run a command in a fresh bash shell, and return its output."""

    command: str
    """The command."""
    cwd: _Path | None = None
    """The directory to run it in."""
    timeout: Annotated[int, Field(ge=1)] | None = None
    """Seconds after which it is stopped. This can only shorten the environment's own limit."""


class ReadFile(Arguments):
    """Return the content of a text file."""

    path: _Path
    """The file."""


class WriteFile(Arguments):
    """Create or replace a file, and the directories above it."""

    path: _Path
    """The file."""
    content: Annotated[str, AfterValidator(_content)]
    """Its whole content."""


class Submit(Arguments):
    """End the episode, and have the work graded."""


_TOOLS: dict[str, type[Arguments]] = {
    "execute_command": ExecuteCommand,
    "read_file": ReadFile,
    "write_file": WriteFile,
    "submit": Submit,
}


def tool_definitions() -> tuple[ToolDefinition, ...]:
    def define(name: str, tool: type[Arguments]) -> ToolDefinition:
        schema = tool.model_json_schema()
        return ToolDefinition(name, schema.pop("description"), schema, is_terminal=tool is Submit)

    return tuple(define(name, tool) for name, tool in _TOOLS.items())


def validate_call(call: ToolCall) -> Arguments | str:
    """Return the call's validated arguments, or else an error message for the policy."""
    if call.name not in _TOOLS:
        return f"There is no tool {call.name!r:.100}. The tools are {', '.join(_TOOLS)}."
    try:
        return _TOOLS[call.name].model_validate(call.arguments)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, e['loc'])) or 'arguments'}: {e['msg']}" for e in error.errors()[:10]]
        return f"Wrong arguments for {call.name}. {'; '.join(problems).replace('Value error, ', '')}."


def calls_to_text(calls: Iterable[ToolCall]) -> str:
    try:
        listed = [{"id": str(call.id), "name": str(call.name), "arguments": call.arguments} for call in calls]
        return json.dumps(listed, ensure_ascii=False, allow_nan=False)
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise JobError(f"`tool_calls` should be ToolCall objects whose arguments are JSON: {error}.") from None


def calls_in(action: str) -> tuple[ToolCall, ...]:
    listed: list[dict[str, Any]] = json.loads(action)
    return tuple(ToolCall(**call) for call in listed)


def as_openai_calls(action: str) -> list[dict[str, Any]]:
    """Return the action as the `tool_calls` of an OpenAI chat message."""
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
        }
        for call in calls_in(action)
    ]
