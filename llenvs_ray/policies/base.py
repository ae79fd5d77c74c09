"""What several policies share: common actions, and reading back what a policy kept."""

import json
from typing import Any

from llenvs_ray.core.records import ToolCall, Turn
from llenvs_ray.env.policy import Decision, PolicyInput
from llenvs_ray.sandbox.actions.tool_calls import calls_to_text


def call(policy_input: PolicyInput, name: str, arguments: dict[str, Any]) -> Decision:
    return Decision(calls_to_text([ToolCall(f"call_{len(policy_input.turns)}", name, arguments)]))


def run(policy_input: PolicyInput, command: str, *, literal: bool) -> Decision:
    return (
        call(policy_input, "execute_command", {"command": command})
        if policy_input.params.tool_mode
        else Decision(command, None, literal)
    )


def submit(policy_input: PolicyInput) -> Decision:
    return (
        call(policy_input, "submit", {})
        if policy_input.params.tool_mode
        else Decision(policy_input.params.submit_keyword, literal=True)
    )


def recall(turn: Turn, kind: str) -> Any:
    """What a policy of this kind kept with the turn, which may have been another's."""
    return json.loads(turn.memory or "{}").get(kind)
