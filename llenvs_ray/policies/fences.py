"""Finds the command in a model's Markdown reply.

A CommonMark parser does not serve here, because it closes a block at the first bare fence, even one in a heredoc or a
quoted string. Where a shell block has several fences that could close it, bash is asked where the command ends.
"""

import re
from dataclasses import dataclass

from llenvs_ray.sandbox.syntax import awaited_end

_SHELLS = {"bash", "sh", "shell", "zsh", "shellscript", "shell-script"}
_NO_COMMANDS = {
    *("text", "txt", "plain", "plaintext", "output", "stdout", "log", "markdown", "md", "diff", "patch", "csv"),
    *("json", "yaml", "yml", "toml", "ini", "xml", "html", "css", "sql", "dockerfile", "makefile"),
    *("python", "py", "python3", "javascript", "js", "typescript", "ts", "c", "cpp", "java", "go", "rust", "ruby"),
}
_OPENING = re.compile(r"(?P<margin>[\s>]*(?:(?:[-*+]|\d+[.)])\s+)?)(?P<fence>`{3,}|~{3,}(?= ?\w)|~~~$)(?P<info>[^`]*)")
_OPENING_AFTER_PROSE = re.compile(r"(?P<margin>)(?<!`)(?P<fence>`{3,})(?P<info>bash|sh|shell)\s*$")
_ON_ONE_LINE = re.compile(r"\s*```(?:(bash|sh|shell) )?([^`].*)```\s*")
_THINK, _THOUGHT = "<think>", "</think>"
_QUOTED_OR_THOUGHT = re.compile(r"""`[^`]+`|"[^"]*"|(?<!\w)'[^']*'(?!\w)|(</think>)""")
_MENTION = re.compile(r"\w </think>([.,]|\s+[a-z])")
_MAX_QUESTIONS = 64
"""How often bash is asked about one reply."""


@dataclass(frozen=True)
class _Block:
    language: str
    text: str


def command_in(reply: str, keyword: str = "SUBMIT") -> str:
    """The last shell block after any thinking, or without a block the whole answer. Empty if there is no command.

    A block that names no language, or an unknown one, serves where none names a shell. Blocks of output, data and
    other languages are never run, unless they hold only the `keyword` that submits.
    """
    answer, blocks = _Scanner(reply.replace("\r\n", "\n")).scan()

    def rank(block: _Block) -> int:
        if block.language in _NO_COMMANDS or not block.text:
            return int(block.text == keyword)
        return 4 if block.language in _SHELLS else 2 if block.language else 3

    best = max(reversed(blocks), key=rank, default=None)
    return answer.strip() if best is None else best.text if rank(best) else ""


def may_ask_bash(reply: str) -> bool:
    """Whether `command_in` may start a process, and so should not run on an event loop."""
    return reply.count("```") + reply.count("~~~") > 2 or "<<" in reply


def after_thinking(reply: str) -> str:
    """For a reply in another form than Markdown: without the thinking that it starts with."""
    return reply.partition(_THOUGHT)[2] if reply.lstrip().startswith(_THINK) else reply


class _Scanner:
    def __init__(self, reply: str) -> None:
        self._reply, self._lines, self._questions = reply, reply.split("\n"), 0

    def scan(self) -> tuple[str, list[_Block]]:
        """The answer that follows the thinking, and its blocks. A template can open the thinking in the prompt."""
        lines, blocks = self._lines, list[_Block]()
        start, at, is_thinking, has_thought = 0, 0, False, False
        while at < len(lines):
            line = lines[at]
            is_thinking = is_thinking or line.lstrip().startswith(_THINK)
            may_end = _THOUGHT in line and (is_thinking or not (has_thought or _MENTION.search(line)))
            if may_end and (end := next((m.end() for m in _QUOTED_OR_THOUGHT.finditer(line) if m[1]), None)):
                if not (blocks or is_thinking) and self._is_bare_heredoc(start, at):
                    break
                lines[at], start, blocks, is_thinking, has_thought = line[end:], at, [], False, True
            elif short := _ON_ONE_LINE.fullmatch(line):
                blocks.append(_Block(short[1] or "", short[2].strip()))
                at += 1
            elif opening := _OPENING.fullmatch(line) or _OPENING_AFTER_PROSE.search(line):
                if not (blocks or is_thinking) and self._is_bare_heredoc(start, at):
                    break
                block, at = self._block(opening, at + 1, may_be_thought=is_thinking or not has_thought)
                blocks.append(block)
            else:
                at += 1
        if is_thinking:  # It never ended, or its end was taken for a part of a command.
            rest = "\n".join(lines[start:]).partition(_THINK)[2].rpartition(_THOUGHT)
            return _Scanner(rest[2]).scan() if rest[1] else ("", [])
        return "\n".join(lines[start:]), blocks

    def _block(self, opening: re.Match[str], first: int, *, may_be_thought: bool) -> tuple[_Block, int]:
        """The block whose text starts at line `first`, and the line at which the scan goes on."""
        language = re.split(r"[\s{}:,]+", opening["info"].strip("{. \t").lower())[0]
        lines, fence, quotes = self._lines, opening["fence"], opening["margin"].count(">")
        marker = re.compile(rf"[\s{'>' * bool(quotes)}]*{fence}{fence[0]}*\s*(\w*).*")
        is_shell, depth, end = language not in _NO_COMMANDS, 0, None
        for at in range(first, len(lines)):
            if may_be_thought and lines[at].lstrip().startswith(_THOUGHT):  # Thinking can end in an open block.
                if not is_shell or self._awaited(self._text(first, at, quotes)) is None:
                    return _Block(language, ""), at
            elif found := marker.fullmatch(lines[at]):
                if found[1]:  # A fence with a language opens a block within this one.
                    depth += 1
                    continue
                end, depth = at if end is None and not depth else end, max(depth - 1, 0)
                is_only_end = end == at and not any(marker.fullmatch(lines[n]) for n in range(at + 1, len(lines)))
                if is_shell and not is_only_end and self._questions < _MAX_QUESTIONS:
                    if self._awaited(self._text(first, at, quotes)) is None:
                        end = at
                        break
                elif end is not None:
                    break
        if end is None:  # A `stop` text can take the closing fence away, or it ends the last line.
            return _Block(language, self._text(first, len(lines), quotes).removesuffix(fence)), len(lines)
        lines[end] = lines[end].lstrip("> \t").lstrip(fence[0])  # The thinking can end on the same line.
        return _Block(language, self._text(first, end, quotes)), end

    def _text(self, first: int, end: int, quotes: int) -> str:
        """Without the margin that a list or a quotation gives to all of its lines."""
        lines = self._lines[first:end]
        if quotes:
            lines = [re.sub(rf"^(\s*> ?){{1,{quotes}}}", "", line) for line in lines]
        margin = min((line[: -len(line.lstrip(" \t"))] for line in lines if line.strip(" \t")), key=len, default="")
        return "\n".join(line.removeprefix(margin) for line in lines).strip()

    def _is_bare_heredoc(self, start: int, at: int) -> bool:
        """Whether the answer is one command without a block, and line `at` is in its heredoc."""
        before = "\n".join(self._lines[start:at])
        return "<<" in before and bool(self._awaited(before)) and self._awaited("\n".join(self._lines[start:])) is None

    def _awaited(self, command: str) -> str | None:
        self._questions += 1
        return awaited_end(command) if self._questions <= _MAX_QUESTIONS else None
