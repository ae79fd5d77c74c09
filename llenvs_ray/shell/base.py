"""What an episode needs of a shell."""

from dataclasses import dataclass
from typing import Protocol

from llenvs_ray.shell.channel import Channel
from llenvs_ray.shell.output import Outcome

UNCLOSED = "Incomplete input: a quote, heredoc or block is not closed."
INCOMPLETE = Outcome("", 2, f"{UNCLOSED} Nothing was run.")


@dataclass(frozen=True)
class Seat:
    """Who runs commands, and where."""

    user: str
    cwd: str
    env: dict[str, str]


class Shell(Protocol):
    async def open(self, channel: Channel, state: bytes | None = None) -> None:
        """Start, from `state` if given, or take up a shell that is already running in the container."""

    async def run(self, command: str, timeout: float, max_chars: int) -> Outcome: ...

    async def state(self) -> bytes | None:
        """What `open` needs to make this shell again in a container with the same files."""
