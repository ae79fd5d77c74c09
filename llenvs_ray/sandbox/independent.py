"""`independent_exec`: a fresh `bash -c` for every command."""

import re

from llenvs_ray.sandbox.channel import Channel
from llenvs_ray.sandbox.output import CommandResult, buffer_for
from llenvs_ray.sandbox.shell import INCOMPLETE_RESULT, UNCLOSED_NOTE, ExecContext
from llenvs_ray.sandbox.syntax import is_incomplete

_UNCLOSED_ERROR = re.compile(r"^bash: (-c|eval): line \d+: .*unexpected (EOF|end of file)", re.MULTILINE)


class IndependentShell:
    def __init__(self, exec_context: ExecContext) -> None:
        self._exec_context = exec_context

    async def open(self, channel: Channel, state: bytes | None = None) -> None:
        self._channel = channel

    async def run(self, command: str, timeout: float, max_chars: int) -> CommandResult:
        # Bash rejects other incomplete input by itself, but it would run a heredoc that has no terminator.
        if "<<" in command and await is_incomplete(command):
            return INCOMPLETE_RESULT
        status, output = await self._channel.execute(
            ["bash", "-c", "--", await self._channel.fit_in_argument(command), "bash"],
            timeout=timeout,
            user=self._exec_context.user,
            cwd=self._exec_context.cwd,
            env=self._exec_context.env,
            output=buffer_for(max_chars),
        )
        text = output.text(max_chars)
        is_unclosed = status == 2 and _UNCLOSED_ERROR.search(text[-300:])
        return CommandResult(text, status, UNCLOSED_NOTE if is_unclosed else None)

    async def state(self) -> None:
        return None
