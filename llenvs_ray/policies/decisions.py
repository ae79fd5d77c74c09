"""Helpers that several policies share: they build common actions, and read what a policy stored with a turn."""

import json
from typing import Any

from llenvs_ray.core.records import ToolCall, Turn
from llenvs_ray.env.policy import Decision, PolicyInput
from llenvs_ray.sandbox.actions.tool_calls import calls_to_text


def tool_call_decision(policy_input: PolicyInput, name: str, arguments: dict[str, Any]) -> Decision:
    """Return the decision to call one tool."""
    return Decision(calls_to_text([ToolCall(f"call_{len(policy_input.turns)}", name, arguments)]))


def command_decision(policy_input: PolicyInput, command: str, *, literal: bool) -> Decision:
    """Return the decision to run a shell command, in text mode or tool mode.

    A `literal` command is run as it is, without passing through the answer extractor.
    """
    if policy_input.params.tool_mode:
        return tool_call_decision(policy_input, "execute_command", {"command": command})
    return Decision(command, None, literal)


def submit_decision(policy_input: PolicyInput) -> Decision:
    """Return the decision to submit, in text mode or tool mode."""
    if policy_input.params.tool_mode:
        return tool_call_decision(policy_input, "submit", {})
    return Decision(policy_input.params.submit_keyword, literal=True)


def read_memory(turn: Turn, key: str) -> Any:
    """Return what is stored under `key` in a turn's memory.

    It is None if a different kind of policy played the turn.
    """
    return json.loads(turn.memory or "{}").get(key)
