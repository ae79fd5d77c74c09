"""Tool mode: an action is a list of calls, which run in order."""

import shlex
import time
from dataclasses import replace

from llenvs_ray.core.files import script_text
from llenvs_ray.core.records import ToolCall, ToolResult, Turn
from llenvs_ray.sandbox.actions.commands import format_observation, observation_limit, run_command
from llenvs_ray.sandbox.actions.tool_calls import (
    MAX_CALLS,
    Arguments,
    ExecuteCommand,
    ReadFile,
    Submit,
    WriteFile,
    calls_in,
    validate_call,
)
from llenvs_ray.sandbox.output import CommandResult, buffer_for, truncate_middle
from llenvs_ray.sandbox.sandbox import Sandbox

MAX_READ_BYTES = 64 * 2**20


class ToolMode:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._timeout, self._limit = sandbox.prepared.params.exec_timeout, observation_limit(sandbox.prepared.params)

    async def read(self, action: str, reply: str | None, literal: bool) -> Turn:
        return Turn(action, "", None, reply=reply, action_type="tool_calls")

    async def play(self, turn: Turn, time_left: float) -> tuple[Turn, bool]:
        """Run the calls. Return the turn with their results, and whether it submits."""
        results: list[ToolResult] = []
        submits, deadline = False, time.monotonic() + time_left
        for call in calls_in(turn.action):
            self._timeout = min(self._sandbox.prepared.params.exec_timeout, deadline - time.monotonic())
            if self._timeout <= 0:
                arguments: Arguments | str = "Not run: the time is up."
            elif submits or len(results) >= MAX_CALLS:
                arguments = f"Not run: an action ends at a submit, or after {MAX_CALLS} calls."
            else:
                arguments = validate_call(call)
            submits |= isinstance(arguments, Submit)
            result = await self._call(call, arguments)
            results.append(replace(result, output=truncate_middle(result.output, self._limit)))
        codes = [result.exit_code for result in results if result.status != "invalid" and result.tool_name != "submit"]
        observation, exit_code = truncate_middle(_format_results(results), self._limit), codes[-1] if codes else None
        if turn.calls and all(result.status == "invalid" for result in results):
            turn = replace(turn, invalid_action=True)  # The model replied, but none of its calls could run.
        return replace(turn, observation=observation, exit_code=exit_code, tool_results=tuple(results)), submits

    async def _call(self, call: ToolCall, arguments: Arguments | str) -> ToolResult:
        match arguments:
            case str(problem):
                return ToolResult(call.id, call.name, f"[Error: {problem}]", "invalid")
            case ExecuteCommand(command=command, cwd=cwd, timeout=timeout):
                command = f"cd -- {shlex.quote(cwd)} || exit; {command}" if cwd else command
                text, code = await run_command(self._sandbox, command, min(timeout or self._timeout, self._timeout))
                return ToolResult(call.id, call.name, text, "error" if code is None else "success", code)
            case ReadFile(path=path):
                result = await self._sandbox.with_reconnect(
                    lambda: self._run_file_tool("read", path, str(MAX_READ_BYTES))
                )
            case WriteFile(path=path, content=content):
                result = await self._sandbox.with_reconnect(lambda: self._write(path, content.encode()))
            case _:
                return ToolResult(call.id, call.name, "[Submitted]")
        if result.exit_code == 0:
            return ToolResult(call.id, call.name, result.text, exit_code=0)
        problem = format_observation(result, self._timeout, self._limit).strip()
        return ToolResult(call.id, call.name, f"[Error: {path}: {problem}]", "error", result.exit_code)

    async def _write(self, path: str, content: bytes) -> CommandResult:
        result = await self._run_file_tool("write", path, await self._sandbox.channel.write_temp_file(content))
        return CommandResult(f"[Wrote {len(content)} bytes to {path}]", 0) if result.exit_code == 0 else result

    async def _run_file_tool(self, *arguments: str) -> CommandResult:
        exec_context = self._sandbox.exec_context
        status, output = await self._sandbox.channel.execute(
            ["bash", "-c", script_text(__package__, "files.sh"), "bash", *arguments],
            timeout=self._timeout,
            user=exec_context.user,
            cwd=exec_context.cwd,
            output=buffer_for(self._limit),
        )
        return CommandResult(output.text(self._limit, exact=True), status)


def _format_results(results: list[ToolResult]) -> str:
    if not results:
        return "[Error: The action has no tool call.]"
    if len(results) == 1:
        return results[0].output or "[The file is empty]"
    return "\n\n".join(f"[{result.tool_name:.100} {result.call_id:.100}]\n{result.output}" for result in results)
