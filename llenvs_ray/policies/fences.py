"""Extracts the shell command from a model's Markdown reply.

A CommonMark parser would not do, because it closes a code block at the first bare fence, even one inside a heredoc or a
quoted string. When several fences could close a shell block, bash is asked where the command really ends.
"""

import re
from dataclasses import dataclass

from llenvs_ray.sandbox.syntax import awaited_end

_SHELL_LANGUAGES = {"bash", "sh", "shell", "zsh", "shellscript", "shell-script"}
_OTHER_LANGUAGES = {
    *("text", "txt", "plain", "plaintext", "output", "stdout", "log", "markdown", "md", "diff", "patch", "csv"),
    *("json", "yaml", "yml", "toml", "ini", "xml", "html", "css", "sql", "dockerfile", "makefile"),
    *("python", "py", "python3", "javascript", "js", "typescript", "ts", "c", "cpp", "java", "go", "rust", "ruby"),
}
_OPENING = re.compile(r"(?P<margin>[\s>]*(?:(?:[-*+]|\d+[.)])\s+)?)(?P<fence>`{3,}|~{3,}(?= ?\w)|~~~$)(?P<info>[^`]*)")
_OPENING_AFTER_PROSE = re.compile(r"(?P<margin>)(?<!`)(?P<fence>`{3,})(?P<info>bash|sh|shell)\s*$")
_ON_ONE_LINE = re.compile(r"\s*```(?:(bash|sh|shell) )?([^`].*)```\s*")
_THINK_OPEN, _THINK_CLOSE = "<think>", "</think>"
_QUOTED_OR_THINK_CLOSE = re.compile(r"""`[^`]+`|"[^"]*"|(?<!\w)'[^']*'(?!\w)|(</think>)""")
"""Captures a closing think tag in group 1, and skips over quoted text so that a quoted tag is not captured."""
_TAG_IN_PROSE = re.compile(r"\w </think>([.,]|\s+[a-z])")
"""Matches a closing think tag that a sentence only mentions, as in "the </think> tag"."""
_MAX_BASH_CALLS = 64
"""The most times that bash is started to parse one reply."""


@dataclass(frozen=True)
class _Block:
    language: str
    text: str


def extract_command(reply: str, keyword: str = "SUBMIT") -> str:
    """Return the command in a reply, or an empty string if it has none.

    The command is the last shell block after any thinking. If no block is labelled as shell, a block with no language
    or an unknown one is used. If there is no block at all, the whole answer is the command. Blocks of output, data or
    other programming languages are never run, unless they contain only the submit `keyword`.
    """
    answer, blocks = _Scanner(reply.replace("\r\n", "\n")).scan()

    def rank(block: _Block) -> int:
        """Score how likely the block is to be the command. A block that scores 0 is never run."""
        if block.language in _OTHER_LANGUAGES or not block.text:
            return int(block.text == keyword)
        return 4 if block.language in _SHELL_LANGUAGES else 2 if block.language else 3

    best = max(reversed(blocks), key=rank, default=None)
    return answer.strip() if best is None else best.text if rank(best) else ""


def may_start_bash(reply: str) -> bool:
    """Whether `extract_command` may start bash for this reply, in which case it should not run on the event loop."""
    return reply.count("```") + reply.count("~~~") > 2 or "<<" in reply


def strip_thinking(reply: str) -> str:
    """Remove the thinking at the start of a reply. This is for replies that are not Markdown, such as JSON."""
    return reply.partition(_THINK_CLOSE)[2] if reply.lstrip().startswith(_THINK_OPEN) else reply


class _Scanner:
    """Reads a reply line by line, to separate the thinking from the answer and to find the answer's code blocks."""

    def __init__(self, reply: str) -> None:
        self._lines, self._bash_calls = reply.split("\n"), 0

    def scan(self) -> tuple[str, list[_Block]]:
        """Return the answer that follows the thinking, and the code blocks in that answer.

        The opening think tag may be missing, because some chat templates put it into the prompt.
        """
        lines, blocks = self._lines, list[_Block]()
        start, index, is_thinking, thinking_ended = 0, 0, False, False
        while index < len(lines):
            line = lines[index]
            is_thinking = is_thinking or line.lstrip().startswith(_THINK_OPEN)
            may_end = _THINK_CLOSE in line and (is_thinking or not (thinking_ended or _TAG_IN_PROSE.search(line)))
            if may_end and (end := next((m.end() for m in _QUOTED_OR_THINK_CLOSE.finditer(line) if m[1]), None)):
                if not (blocks or is_thinking) and self._is_bare_heredoc(start, index):
                    break
                lines[index], start, blocks, is_thinking, thinking_ended = line[end:], index, [], False, True
            elif one_line := _ON_ONE_LINE.fullmatch(line):
                blocks.append(_Block(one_line[1] or "", one_line[2].strip()))
                index += 1
            elif opening := _OPENING.fullmatch(line) or _OPENING_AFTER_PROSE.search(line):
                if not (blocks or is_thinking) and self._is_bare_heredoc(start, index):
                    break
                block, index = self._read_block(opening, index + 1, may_be_thinking=is_thinking or not thinking_ended)
                blocks.append(block)
            else:
                index += 1
        if is_thinking:  # Either the thinking never ended, or its closing tag was mistaken for part of a command.
            rest = "\n".join(lines[start:]).partition(_THINK_OPEN)[2].rpartition(_THINK_CLOSE)
            return _Scanner(rest[2]).scan() if rest[1] else ("", [])
        return "\n".join(lines[start:]), blocks

    def _read_block(self, opening: re.Match[str], first: int, *, may_be_thinking: bool) -> tuple[_Block, int]:
        """Read the block whose text starts at line `first`. Return it, and the line at which to continue scanning."""
        language = re.split(r"[\s{}:,]+", opening["info"].strip("{. \t").lower())[0]
        lines, fence, quote_depth = self._lines, opening["fence"], opening["margin"].count(">")
        marker = re.compile(rf"[\s{'>' * bool(quote_depth)}]*{fence}{fence[0]}*\s*(\w*).*")
        is_shell, depth, end = language not in _OTHER_LANGUAGES, 0, None
        for index in range(first, len(lines)):
            # The thinking can end inside a block that was never closed.
            if may_be_thinking and lines[index].lstrip().startswith(_THINK_CLOSE):
                if not is_shell or self._missing_terminator(self._block_text(first, index, quote_depth)) is None:
                    return _Block(language, ""), index
            elif found := marker.fullmatch(lines[index]):
                if found[1]:  # A fence with a language opens a nested block.
                    depth += 1
                    continue
                if end is None and not depth:
                    end = index  # The block ends here, unless bash finds that the command continues.
                depth = max(depth - 1, 0)
                is_only_end = end == index and not any(marker.fullmatch(lines[n]) for n in range(index + 1, len(lines)))
                if is_shell and not is_only_end and self._bash_calls < _MAX_BASH_CALLS:
                    if self._missing_terminator(self._block_text(first, index, quote_depth)) is None:
                        end = index
                        break
                elif end is not None:
                    break
        # No closing fence stands on its own line: a stop sequence removed it, or it is at the end of the last line.
        if end is None:
            return _Block(language, self._block_text(first, len(lines), quote_depth).removesuffix(fence)), len(lines)
        # Keep the rest of the line, because the closing think tag can follow the fence.
        lines[end] = lines[end].lstrip("> \t").lstrip(fence[0])
        return _Block(language, self._block_text(first, end, quote_depth)), end

    def _block_text(self, first: int, end: int, quote_depth: int) -> str:
        """Join a range of lines, without the indentation or `>` marks that a list or a block quote adds to each."""
        lines = self._lines[first:end]
        if quote_depth:
            lines = [re.sub(rf"^(\s*> ?){{1,{quote_depth}}}", "", line) for line in lines]
        margin = min((line[: -len(line.lstrip(" \t"))] for line in lines if line.strip(" \t")), key=len, default="")
        return "\n".join(line.removeprefix(margin) for line in lines).strip()

    def _is_bare_heredoc(self, start: int, index: int) -> bool:
        """Whether the answer is a single command outside any block, with line `index` inside that command's heredoc."""
        before = "\n".join(self._lines[start:index])
        return (
            "<<" in before
            and bool(self._missing_terminator(before))
            and self._missing_terminator("\n".join(self._lines[start:])) is None
        )

    def _missing_terminator(self, command: str) -> str | None:
        """Ask bash what the command still needs in order to end, such as a closing quote. None means nothing."""
        self._bash_calls += 1
        return awaited_end(command) if self._bash_calls <= _MAX_BASH_CALLS else None
