"""The two modes in which a policy can act."""

from typing import Protocol

from llenvs_ray.core.records import Turn
from llenvs_ray.sandbox.actions.text import TextMode
from llenvs_ray.sandbox.actions.tools import ToolMode
from llenvs_ray.sandbox.sandbox import Sandbox


class ActionMode(Protocol):
    async def read(self, action: str, reply: str | None, literal: bool) -> Turn:
        """Return the turn that the policy asks for, without running it."""

    async def play(self, turn: Turn, time_left: float) -> tuple[Turn, bool]:
        """Run the turn, and return it with its result and whether it submits. The caller charges steps and time."""


def action_mode(sandbox: Sandbox) -> ActionMode:
    return ToolMode(sandbox) if sandbox.prepared.params.tool_mode else TextMode(sandbox)
