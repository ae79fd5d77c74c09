"""What an episode needs of a shell."""

from dataclasses import dataclass
from typing import Protocol

from llenvs_ray.sandbox.channel import Channel
from llenvs_ray.sandbox.output import CommandResult

UNCLOSED = "Incomplete input: a quote, heredoc or block is not closed."
INCOMPLETE = CommandResult("", 2, f"{UNCLOSED} Nothing was run.")


@dataclass(frozen=True)
class ExecContext:
    """Who runs commands, and where."""

    user: str
    cwd: str
    env: dict[str, str]


class Shell(Protocol):
    async def open(self, channel: Channel, state: bytes | None = None) -> None:
        """Start, from `state` if given, or take up a shell that is already running in the container."""

    async def run(self, command: str, timeout: float, max_chars: int) -> CommandResult: ...

    async def state(self) -> bytes | None:
        """What `open` needs to make this shell again in a container with the same files."""
