"""A command's output, which is held in bounded memory however long it is, and decoded when the command ends."""

import re
from dataclasses import dataclass

MAX_CHARS = 4_000_000
"""The maximum length of an observation. It applies even if `max_observation_chars` is None."""
KILLED_STATUS = 137
"""The exit status of a process that SIGKILL ended."""

_SHORT_NOTE = "\n[... cut ...]\n"
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]Pk_^][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")


class BoundedOutput:
    """Keeps the first and the last `keep` bytes of a stream, and counts all of them."""

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
        self.size += len(data)
        room = self._keep - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -self._keep]

    def __bytes__(self) -> bytes:
        return bytes(self._head + self._tail)

    def text(self, limit: int = MAX_CHARS, *, terminal: bool = False, exact: bool = False) -> str:
        """Decode the output, and cut out its middle if it is over `limit` characters.

        `terminal` renders it as a screen would show it, and `exact` keeps trailing newlines.
        """
        text = bytes(self).decode(errors="replace")
        text = render_terminal(text) if terminal else text
        text = text if exact else text.rstrip("\n")
        if len(text) <= limit and self.size == len(self._head) + len(self._tail):
            return text
        return _without_middle(text, limit, f"\n[... cut; the whole output was {self.size} bytes ...]\n")


def truncate_middle(text: str, limit: int) -> str:
    return text if len(text) <= limit else _without_middle(text, limit, _SHORT_NOTE)


def _without_middle(text: str, limit: int, note: str) -> str:
    note = note if limit >= 2 * len(note) else _SHORT_NOTE[:limit]
    half = min(limit - len(note), len(text)) // 2
    return text[:half] + note + text[len(text) - half :]


def buffer_for(chars: int) -> BoundedOutput:
    """Return a buffer that holds `chars` characters, even if each takes four bytes."""
    return BoundedOutput(2 * chars + 4)


@dataclass(frozen=True)
class CommandResult:
    text: str
    exit_code: int | None
    """None when the command was stopped at its timeout."""
    note: str | None = None
    """A message for the policy that the output does not contain, for example that the shell was restarted."""


def render_terminal(text: str) -> str:
    """Remove escape sequences, and keep only the last version of each line that a carriage return redrew."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in _ESCAPES.sub("", text).split("\n"))
