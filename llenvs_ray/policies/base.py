"""A policy keeps nothing between calls: all that it may know of a rollout is in the `View`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.records import Turn
from llenvs_ray.env.state import ToolCall
from llenvs_ray.env.tool_calls import calls_to_text
from llenvs_ray.tasks.task import Task


@dataclass(frozen=True)
class View:
    task: Task
    params: EnvParams
    turns: Sequence[Turn]
    """The whole episode so far, with a branch's prefix."""
    start: int
    """The step at which the policy took over."""
    seed: int
    """Particular to this rollout and this turn."""


@dataclass(frozen=True)
class Decision:
    action: str
    reply: str | None = None
    """The model's whole reply, where the action is only a part of it."""
    literal: bool = False
    """The action is a command already, and passes no extractor."""


def call(view: View, name: str, arguments: dict[str, Any]) -> Decision:
    return Decision(calls_to_text([ToolCall(f"call_{len(view.turns)}", name, arguments)]))


def run(view: View, command: str, *, literal: bool) -> Decision:
    return (
        call(view, "execute_command", {"command": command})
        if view.params.tool_mode
        else Decision(command, None, literal)
    )


def submit(view: View) -> Decision:
    return call(view, "submit", {}) if view.params.tool_mode else Decision(view.params.submit_keyword, literal=True)


class Policy(Protocol):
    async def act(self, view: View) -> Decision: ...
