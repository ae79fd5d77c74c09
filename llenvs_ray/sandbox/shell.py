"""The interface of a shell, which `independent_exec` and `tmux_session` both implement."""

from dataclasses import dataclass
from typing import Protocol

from llenvs_ray.sandbox.channel import Channel
from llenvs_ray.sandbox.output import CommandResult

UNCLOSED_NOTE = "Incomplete input: a quote, heredoc or block is not closed."
INCOMPLETE_RESULT = CommandResult("", 2, f"{UNCLOSED_NOTE} Nothing was run.")


@dataclass(frozen=True)
class ExecContext:
    """The user, the working directory and the extra variables with which commands run."""

    user: str
    cwd: str
    env: dict[str, str]


class Shell(Protocol):
    async def open(self, channel: Channel, state: bytes | None = None) -> None:
        """Attach to the shell that is running in the container, or else start one, from `state` if that is given."""

    async def run(self, command: str, timeout: float, max_chars: int) -> CommandResult: ...

    async def state(self) -> bytes | None:
        """Return what `open` needs to recreate this shell in a container with the same files."""
