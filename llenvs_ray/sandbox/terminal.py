"""Sending raw keystrokes to the tmux pane, and reading what they put on its screen."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.runtimes.base import ENGINE_DIR
from llenvs_ray.sandbox.channel import Channel, ChannelResponse
from llenvs_ray.sandbox.output import MAX_CHARS, buffer_for, render_terminal, truncate_middle

SCREEN_LINE = b"__llenvs_screen="
"""The start of the line in a saved shell state that redraws the screen."""
_LAST_SCREEN_SEPARATOR = b" # seen "
_NEW_OUTPUT_HEADER = "New Terminal Output:\n"
WHOLE_SCREEN_HEADER = "Current Terminal Screen:\n"
_CAPTURE_COMMANDS = (
    *("display-message", "-p", "#{cursor_y} #{history_size} #{history_limit} #{alternate_on}"),
    *(";", "capture-pane", "-p", "-S", "-"),
)
_MAY_NAME_A_KEY = re.compile(r"[!-~]{1,16}")
_CHUNK_CHARS = 3000
"""Keys are sent in chunks, because a tmux command can be 16 KB at most."""

type TmuxCommand = Callable[..., Awaitable[str | None]]


class _PaneCapture(NamedTuple):
    history: list[str]
    screen: list[str]
    cursor: int
    overflowed: bool
    is_full_screen: bool


class Terminal:
    def __init__(self, channel: Channel, tmux: TmuxCommand) -> None:
        self._channel, self._tmux = channel, tmux
        self._last_screen: tuple[list[str], int] | None = None
        """The screen and the cursor's row after the last keys. The container also stores them, for its snapshots."""

    async def load_last_screen(self, state: bytes | None) -> None:
        """Load the last screen from a saved shell state if it has one, and otherwise from the container."""
        if state and state.startswith(SCREEN_LINE):
            await self._channel.call("write", "seen", state.partition(b"\n")[0].partition(_LAST_SCREEN_SEPARATOR)[2])
        status, seen = await self._channel.call("fetch", "seen", str(MAX_CHARS))
        self._last_screen = None if status else json.loads(seen)

    async def screen(self) -> str:
        pane = await self._capture()
        return _text(pane.screen) if pane else ""

    async def type(self, keystrokes: Sequence[tuple[str, float]], max_chars: int) -> str | None:
        """Send the keys, and return the output since the last call, or the whole screen if it was redrawn.

        Returns None if the tmux session has ended.
        """
        self._channel.watch_pane(stream := ChannelResponse(buffer_for(max_chars), begun=True))
        for keys, seconds in keystrokes:
            began = time.monotonic()
            if keys and not await self._send(keys):
                return None
            await asyncio.sleep(began + seconds - time.monotonic())
        pane = await self._capture(";", "clear-history")
        if not pane or (await self._channel.call("has_pane"))[0]:
            return None
        (before, row), lines = self._last_screen or ([], 0), pane.history + pane.screen
        self._last_screen = pane.screen, pane.cursor
        await self._channel.call("write", "seen", json.dumps(self._last_screen))
        if pane.overflowed and (raw := stream.finish()).size:  # tmux has dropped the first lines.
            return _NEW_OUTPUT_HEADER + raw.text(max_chars, terminal=True)
        if pane.is_full_screen or lines[:row] != before[:row]:
            return truncate_middle(WHOLE_SCREEN_HEADER + _text(pane.screen), max_chars)
        return truncate_middle(_NEW_OUTPUT_HEADER + _text(lines[row:]), max_chars)

    async def state(self) -> bytes:
        """Return the line that redraws the screen, which goes before the shell's own state.

        Raises `SnapshotError` unless the terminal is at an empty prompt, because a running program or a half-typed line
        cannot be saved this way.
        """
        if self._last_screen is None:
            return b""
        no_prompt_file, recorded = await self._channel.call("fetch", "shell/prompt", "10000")
        if no_prompt_file:
            return b""
        prompt = render_terminal(recorded.decode(errors="replace")).translate({1: None, 2: None}).rstrip()
        pane = await self._capture()
        shown = "\n".join(pane.history + pane.screen).rstrip() if pane else ""
        if not prompt or not shown.endswith(prompt):
            raise SnapshotError("the terminal is not at an empty prompt")
        escaped = "".join(f"\\x{byte:02x}" for byte in shown.removesuffix(prompt).encode())
        redraw = f"$'{escaped}'; printf %s \"$__llenvs_screen\"; : >{ENGINE_DIR}/shell/prompt"
        return SCREEN_LINE + redraw.encode() + _LAST_SCREEN_SEPARATOR + json.dumps(self._last_screen).encode() + b"\n"

    async def _send(self, keys: str) -> bool:
        """Send `keys` as tmux reads one argument: as a key's name, such as `C-c`, or else as text. False on failure."""
        await self._channel.call("expect_keys")
        literal = () if _MAY_NAME_A_KEY.fullmatch(keys) else ("-l",)
        for number, text in enumerate(keys.split("\0")):
            if number and await self._tmux("send-keys", "C-@") is None:
                return False
            for start in range(0, len(text), _CHUNK_CHARS):
                # tmux would take a trailing semicolon as the end of its own command.
                chunk = re.sub(r";\Z", r"\\;", text[start : start + _CHUNK_CHARS])
                if await self._tmux("send-keys", *literal, "--", chunk) is None:
                    return False
        return True

    async def _capture(self, *then: str) -> _PaneCapture | None:
        if not (output := await self._tmux(*_CAPTURE_COMMANDS, *then)):
            return None
        numbers, *lines = output.removesuffix("\n").split("\n")
        cursor, size, limit, alternate = map(int, numbers.split())
        return _PaneCapture(lines[:size], lines[size:], cursor, size >= 0.9 * limit, bool(alternate))


def _text(lines: list[str]) -> str:
    return "\n".join(lines).rstrip("\n")
