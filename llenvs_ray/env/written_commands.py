"""Finds the command that another agent's harness ran for a reply without tool calls."""

import re

_FENCED = r"```(?:{})[ \t\r]*\n(.*?)\r?\n```"
_MARKED = (
    re.compile(_FENCED.format("mswea_bash_command"), re.DOTALL),
    re.compile(r"<(?:mswea_bash_command|execute_bash)>(.*?)</(?:mswea_bash_command|execute_bash)>", re.DOTALL),
    re.compile(_FENCED.format("bash|sh|shell"), re.DOTALL | re.IGNORECASE),
)
"""The ways to mark a command, most specific first."""
_UNMARKED = re.compile(_FENCED.format(""), re.DOTALL)
_RAN = re.compile(r'<returncode>|"returncode"')
_REFUSED = re.compile(r"exactly one action|format error|tool call error|nothing was run", re.IGNORECASE)
_ANSWER_HEAD = 200


class NotReplayableError(Exception):
    """A step may have run an unknown command. The message completes a sentence that begins with "step N"."""


def written_command(reply: str, answer: str, *, uses_tools: bool) -> str | None:
    """Return the command that ran, or None if none did.

    `answer` is what the agent was told next. `uses_tools` says whether its other steps have tool calls.

    Raises `NotReplayableError` where something may have run, and the reply does not show what.
    """
    ran, is_answered = bool(_RAN.search(answer, 0, _ANSWER_HEAD)), bool(answer.strip())
    patterns = (*_MARKED, _UNMARKED) if ran else _MARKED
    blocks = next((found for pattern in patterns if (found := list(pattern.finditer(reply)))), [])
    # A command's own output can quote a harness's complaint, so an only command needs more proof that it did not run.
    is_refused = _REFUSED.search(answer, 0, _ANSWER_HEAD) and (len(blocks) != 1 or _is_complaint(answer))
    if not ran and is_refused:
        return None
    if len(blocks) == 1 and (ran or not uses_tools):
        command = blocks[0][1].strip()
        if "<<" in command and "```" in reply[blocks[0].end() :]:
            raise NotReplayableError("has a heredoc with code fences in it, so the end of its command is not known")
        return command
    if not ran and ((uses_tools and not (blocks and is_answered)) or not (blocks or is_answered)):
        return None
    raise NotReplayableError(f"has {len(blocks) or 'no'} shell blocks and no tool call, so what it ran is not known")


def _is_complaint(answer: str) -> bool:
    return answer.lstrip().startswith(("Please always provide", "Format error", "Tool call error", "[Your reply"))
