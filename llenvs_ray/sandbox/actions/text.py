"""Text mode: an action is a shell command, or the keyword that submits."""

import asyncio
from dataclasses import replace

from llenvs_ray.core.records import Turn
from llenvs_ray.sandbox.actions.commands import run_command
from llenvs_ray.sandbox.actions.extraction import Extraction
from llenvs_ray.sandbox.actions.keystrokes import play_keys
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.sandbox.syntax import is_incomplete

_MAX_SUBMIT_CANDIDATES = 100


class TextMode:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._params = sandbox, sandbox.prepared.params
        self._extraction = Extraction(self._params) if self._params.answer_extractor else None

    async def read(self, action: str, reply: str | None, literal: bool) -> Turn:
        """Turn the policy's output into a turn that is not yet played. A `literal` action bypasses the extractor."""
        if self._extraction and not literal:
            return await asyncio.to_thread(self._extraction.read, reply or action)
        return Turn(action, "", None, reply=reply)

    async def play(self, turn: Turn, time_left: float) -> tuple[Turn, bool]:
        """Run the action. Return the turn with its observation, and whether it submits."""
        if turn.action_type == "keystrokes":
            return await play_keys(self._sandbox, turn, time_left)
        command, submits = await self._parse(turn.action)
        if submits and not command.strip():
            return turn, True
        timeout = min(self._params.command_soft_timeout or self._params.exec_timeout, time_left)
        observation, exit_code = await run_command(self._sandbox, command, timeout)
        return replace(turn, observation=observation, exit_code=exit_code), submits

    async def _parse(self, action: str) -> tuple[str, bool]:
        """Return the command to run, and whether to submit after it. Text after the submit keyword is dropped."""
        keyword = self._params.submit_keyword
        if keyword not in action:
            return action, False
        if self._params.submit_match == "contains":
            return "", True
        lines = action.split("\n")
        candidates = [number for number, line in enumerate(lines) if line.strip() == keyword]
        for number in candidates[:_MAX_SUBMIT_CANDIDATES]:
            before = "\n".join(lines[:number])
            if not before.strip() or not (before.endswith("\\") or await is_incomplete(before)):
                return before, True
        return action, False
