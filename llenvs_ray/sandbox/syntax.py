"""Finding where shell commands end. The host's bash parses them with `-n`, which runs nothing."""

import asyncio
import re
from collections.abc import Iterator

from llenvs_ray.runtimes.programs import run

_CHECK = ("bash", "-O", "extglob", "-n")
# A command can only be incomplete if it contains one of these, so most commands need no `bash -n` process.
_MAY_OPEN = re.compile(r"""['"`\\({\[&|#]|<<|\b(if|for|while|until|case|select|function|coproc)\b""")
_INCOMPLETE = re.compile(r"unexpected EOF|unexpected end of file|delimited by end-of-file \(wanted `(?P<end>.*)'\)")
_PLAIN_PROGRAMS = (
    ": [ awk base64 basename cat cd chmod chown cmp cp curl cut date df diff dirname du echo export false file find "
    "free git grep gzip head hostname id jq kill ln ls md5sum mkdir mv nl od pgrep pkill printf ps pwd readlink "
    "realpath rg rm rmdir sed seq sha256sum sleep sort stat tail tar tee test touch tr tree true type uname uniq unset "
    "unzip wait wc wget which whoami xxd"
)
_PLAIN_NAMES = "|".join(map(re.escape, _PLAIN_PROGRAMS.split()))
_PLAIN_COMMAND = re.compile(rf"\s*(\w+=[\w./:-]*(\s+|$))*((/usr)?(/bin/)?({_PLAIN_NAMES})(\s.*)?)?")
_HIDES_A_COMMAND = re.compile(r"[`(]|-exec|stty")
_SEPARATOR = re.compile(r"[;|\n]|(?<!>)&(?!>)")


def is_plain(text: str) -> bool:
    """Whether `text` only runs common programs, which cannot change the settings that `hooks/settings.sh` saves."""
    return not _HIDES_A_COMMAND.search(text) and all(map(_PLAIN_COMMAND.fullmatch, _SEPARATOR.split(text)))


async def is_incomplete(text: str) -> bool:
    """Whether an interactive bash would wait for more input: inside a quote, a heredoc or a compound command."""
    return bool(_MAY_OPEN.search(text) and await asyncio.to_thread(_incomplete_error, text))


def awaited_end(text: str) -> str | None:
    """Return None for a complete command, the terminator of an open heredoc, or "" if something else is open."""
    error = _incomplete_error(text) if _MAY_OPEN.search(text) else None
    return error["end"] or "" if error else None


def split_commands(script: str) -> Iterator[str]:
    """Yield a script's top-level commands, without the blank lines and comments between them."""
    lines: list[str] = []
    terminator = None
    for line in script.split("\n"):
        if not lines and line.lstrip()[:1] in ("", "#"):
            continue
        lines.append(line)
        continued = (len(line) - len(line.rstrip("\\"))) % 2
        if continued or (terminator is not None and line.lstrip("\t") != terminator):
            continue
        error = _incomplete_error("\n".join(lines))
        terminator = error["end"] if error else None
        if not error:
            yield "\n".join(lines)
            lines = []
    if lines:
        yield "\n".join(lines)


def _incomplete_error(text: str) -> re.Match[str] | None:
    checked = run(_CHECK, text=text + "\n", env={"LC_ALL": "C"})
    return _INCOMPLETE.search(checked.stderr)
