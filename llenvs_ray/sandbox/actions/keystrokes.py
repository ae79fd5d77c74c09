"""Actions that consist of raw keystrokes, each with a time to wait after it."""

import json
from collections.abc import Iterable
from dataclasses import replace

from llenvs_ray.core.records import Turn
from llenvs_ray.sandbox.actions.commands import MAX_COMMAND_BYTES, observation_limit
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.sandbox.tmux import TmuxShell

MAX_DURATION = 60


def keys_to_text(commands: Iterable[tuple[str, float]], *, submit: bool) -> str:
    """Encode keystrokes as the JSON text that is stored as the action."""
    listed = [
        {"keystrokes": keys, "duration": min(seconds, MAX_DURATION) if seconds > 0 else 0} for keys, seconds in commands
    ]
    return json.dumps({"commands": listed, "submit": submit}, ensure_ascii=False)


async def play_keys(sandbox: Sandbox, turn: Turn, time_left: float) -> tuple[Turn, bool]:
    """Type the keys for which there is time. Return the turn with its observation, and whether it submits."""
    shell, action, keystrokes = sandbox.shell, json.loads(turn.action), []
    assert isinstance(shell, TmuxShell)
    if len(turn.action.encode()) > MAX_COMMAND_BYTES:
        refusal = f"[An action can be {MAX_COMMAND_BYTES} bytes at most. Nothing was run.]"
        return replace(turn, observation=refusal), False
    for command in action["commands"]:
        if time_left > 0:
            keystrokes.append((command["keystrokes"], min(command["duration"], time_left)))
        time_left -= command["duration"]
    result = await sandbox.with_reconnect(lambda: shell.type(keystrokes, observation_limit(sandbox.prepared.params)))
    observation = "\n".join(filter(None, [result.text, result.note and f"[{result.note}]"]))
    return replace(turn, observation=observation), action["submit"] and time_left > 0
