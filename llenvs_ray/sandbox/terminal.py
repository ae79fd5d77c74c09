"""Raw keys into the tmux pane, and what they bring onto its screen."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.sandbox.channel import ENGINE_DIR, Channel, Reply
from llenvs_ray.sandbox.output import MAX_CHARS, as_shown, clip_for, cut

SCREEN_LINE = b"__llenvs_screen="
"""Starts the line of a shell's state that brings its screen back."""
_SEEN = b" # seen "
_NEW, WHOLE = "New Terminal Output:\n", "Current Terminal Screen:\n"
_LOOK = (
    *("display-message", "-p", "#{cursor_y} #{history_size} #{history_limit} #{alternate_on}"),
    *(";", "capture-pane", "-p", "-S", "-"),
)
_MAY_NAME_A_KEY = re.compile(r"[!-~]{1,16}")
_CHUNK_CHARS = 3000
"""A tmux command can be 16 KB."""

type Tmux = Callable[..., Awaitable[str | None]]


class _Look(NamedTuple):
    history: list[str]
    screen: list[str]
    cursor: int
    overflowed: bool
    is_full_screen: bool


class Terminal:
    def __init__(self, channel: Channel, tmux: Tmux) -> None:
        self._channel, self._tmux = channel, tmux
        self._seen: tuple[list[str], int] | None = None
        """The screen and the cursor's row after the last keys. The container has a copy, for its own copies."""

    async def take_up(self, state: bytes | None) -> None:
        if state and state.startswith(SCREEN_LINE):
            await self._channel.call("write", "seen", state.partition(b"\n")[0].partition(_SEEN)[2])
        status, seen = await self._channel.call("fetch", "seen", str(MAX_CHARS))
        self._seen = None if status else json.loads(seen)

    async def screen(self) -> str:
        look = await self._look()
        return _text(look.screen) if look else ""

    async def type(self, keystrokes: Sequence[tuple[str, float]], max_chars: int) -> str | None:
        """What is new since the last call, or else the screen. None if the session has ended."""
        self._channel.watch_pane(stream := Reply(clip_for(max_chars), begun=True))
        for keys, seconds in keystrokes:
            began = time.monotonic()
            if keys and not await self._send(keys):
                return None
            await asyncio.sleep(began + seconds - time.monotonic())
        look = await self._look(";", "clear-history")
        if not look or (await self._channel.call("has_pane"))[0]:
            return None
        (before, row), lines = self._seen or ([], 0), look.history + look.screen
        self._seen = look.screen, look.cursor
        await self._channel.call("write", "seen", json.dumps(self._seen))
        if look.overflowed and (raw := stream.finish()).size:  # tmux has dropped the first lines.
            return _NEW + raw.text(max_chars, terminal=True)
        if look.is_full_screen or lines[:row] != before[:row]:
            return cut(WHOLE + _text(look.screen), max_chars)
        return cut(_NEW + _text(lines[row:]), max_chars)

    async def state(self) -> bytes:
        """Goes before the shell's own state. Raises `SnapshotError` where that is not all there is to the terminal."""
        if self._seen is None:
            return b""
        untyped, recorded = await self._channel.call("fetch", "shell/prompt", "10000")
        if untyped:
            return b""
        prompt = as_shown(recorded.decode(errors="replace")).translate({1: None, 2: None}).rstrip()
        look = await self._look()
        shown = "\n".join(look.history + look.screen).rstrip() if look else ""
        if not prompt or not shown.endswith(prompt):
            raise SnapshotError("the terminal is not at an empty prompt")
        escaped = "".join(f"\\x{byte:02x}" for byte in shown.removesuffix(prompt).encode())
        again = f"$'{escaped}'; printf %s \"$__llenvs_screen\"; : >{ENGINE_DIR}/shell/prompt"
        return SCREEN_LINE + again.encode() + _SEEN + json.dumps(self._seen).encode() + b"\n"

    async def _send(self, keys: str) -> bool:
        """As tmux takes one argument: the name of a key, or else text."""
        await self._channel.call("expect_keys")
        literal = () if _MAY_NAME_A_KEY.fullmatch(keys) else ("-l",)
        for number, text in enumerate(keys.split("\0")):
            if number and await self._tmux("send-keys", "C-@") is None:
                return False
            for start in range(0, len(text), _CHUNK_CHARS):
                chunk = re.sub(r";\Z", r"\\;", text[start : start + _CHUNK_CHARS])  # tmux would end its command there.
                if await self._tmux("send-keys", *literal, "--", chunk) is None:
                    return False
        return True

    async def _look(self, *then: str) -> _Look | None:
        if not (output := await self._tmux(*_LOOK, *then)):
            return None
        numbers, *lines = output.removesuffix("\n").split("\n")
        cursor, size, limit, alternate = map(int, numbers.split())
        return _Look(lines[:size], lines[size:], cursor, size >= 0.9 * limit, bool(alternate))


def _text(lines: list[str]) -> str:
    return "\n".join(lines).rstrip("\n")
