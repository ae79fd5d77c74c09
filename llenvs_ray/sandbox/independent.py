"""`independent_exec`: a fresh `bash -c` for every command."""

import re

from llenvs_ray.sandbox.channel import Channel
from llenvs_ray.sandbox.output import CommandResult, clip_for
from llenvs_ray.sandbox.shell import INCOMPLETE, UNCLOSED, ExecContext
from llenvs_ray.sandbox.syntax import is_incomplete

_UNCLOSED = re.compile(r"^bash: (-c|eval): line \d+: .*unexpected (EOF|end of file)", re.MULTILINE)


class IndependentShell:
    def __init__(self, exec_context: ExecContext) -> None:
        self._seat = exec_context

    async def open(self, channel: Channel, state: bytes | None = None) -> None:
        self._channel = channel

    async def run(self, command: str, timeout: float, max_chars: int) -> CommandResult:
        # Bash reports other incomplete input itself, but runs a heredoc that has no end.
        if "<<" in command and await is_incomplete(command):
            return INCOMPLETE
        exec_context = self._seat
        status, output = await self._channel.execute(
            ["bash", "-c", "--", await self._channel.fit_in_argument(command), "bash"],
            timeout=timeout,
            user=exec_context.user,
            cwd=exec_context.cwd,
            env=exec_context.env,
            output=clip_for(max_chars),
        )
        text = output.text(max_chars)
        return CommandResult(text, status, UNCLOSED if status == 2 and _UNCLOSED.search(text[-300:]) else None)

    async def state(self) -> None:
        return None
