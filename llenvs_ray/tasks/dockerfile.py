"""Reading a Dockerfile's instructions, without mistaking a continued line or a heredoc's line for one."""

import codecs
import re
from collections.abc import Iterable, Iterator

_HEREDOC = re.compile(rb"(?<!<)<<-?[\"']?([A-Za-z_]\w*)")


def base_images(dockerfile: bytes) -> list[str]:
    """Return the images that FROM names, except for earlier build stages and names that contain a variable."""
    found, stages = [], {"scratch"}
    for _, words in _lines(dockerfile):
        operands = _from_operands(words)
        if operands and operands[0].lower() not in stages and "$" not in operands[0]:
            found.append(operands[0])
        stages.update(name.lower() for name in operands[2:])
    return found


def with_arguments(dockerfile: bytes, names: Iterable[str]) -> bytes:
    """Return the Dockerfile with an ARG for each of `names` after every FROM."""
    added = "".join(f"ARG {name}\n" for name in names).encode()
    return b"".join(line + b"\n" + (added if _from_operands(words) else b"") for line, words in _lines(dockerfile))


def newer_syntax(dockerfile: bytes) -> dict[str, tuple[int, int]]:
    """Return the syntax in use that older versions of Podman lack, each with the first version that has it."""
    found = {}
    for _, words in _lines(dockerfile):
        keyword = words[0].upper() if words else ""
        if keyword in ("COPY", "ADD") and any(word.partition("=")[0] == "--link" for word in words):
            found[f"`{keyword} --link`"] = (5, 6)
        if keyword in ("COPY", "ADD", "RUN") and any(_HEREDOC.match(word.encode()) for word in words):
            found["a heredoc"] = (4, 8)
    return found


def _from_operands(words: list[str]) -> list[str]:
    return [word for word in words[1:] if words[0].upper() == "FROM" and not word.startswith("--")]


def _lines(dockerfile: bytes) -> Iterator[tuple[bytes, list[str]]]:
    """Yield each line with the words of the instruction that it completes, or with none."""
    instruction, heredocs = b"", list[bytes]()
    for line in dockerfile.removeprefix(codecs.BOM_UTF8).splitlines():
        words = []
        if heredocs:
            heredocs = heredocs[line.strip() == heredocs[0] :]
        elif line.strip() and not line.lstrip().startswith(b"#"):
            instruction += line.rstrip().removesuffix(b"\\")
            if not line.rstrip().endswith(b"\\"):
                words = instruction.decode(errors="replace").split()
                instruction, heredocs = b"", _HEREDOC.findall(instruction)
        yield line, words
