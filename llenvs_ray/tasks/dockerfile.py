"""Finding a Dockerfile's FROM instructions, without mistaking a continued line or a heredoc's line for one."""

import codecs
import re
from collections.abc import Iterable, Iterator


def base_images(dockerfile: bytes) -> list[str]:
    """Return the images that FROM names, except for earlier build stages and names that contain a variable."""
    found, stages = [], {"scratch"}
    for _, operands in _lines(dockerfile):
        if operands and operands[0].lower() not in stages and "$" not in operands[0]:
            found.append(operands[0])
        stages.update(name.lower() for name in operands[2:])
    return found


def with_arguments(dockerfile: bytes, names: Iterable[str]) -> bytes:
    """Return the Dockerfile with an ARG for each of `names` after every FROM."""
    added = "".join(f"ARG {name}\n" for name in names).encode()
    return b"".join(line + b"\n" + (added if operands else b"") for line, operands in _lines(dockerfile))


def _lines(dockerfile: bytes) -> Iterator[tuple[bytes, list[str]]]:
    """Yield each line with a list of operands, which is empty unless the line completes a FROM instruction."""
    instruction, heredocs = b"", list[bytes]()
    for line in dockerfile.removeprefix(codecs.BOM_UTF8).splitlines():
        operands = []
        if heredocs:
            heredocs = heredocs[line.strip() == heredocs[0] :]
        elif line.strip() and not line.lstrip().startswith(b"#"):
            instruction += line.rstrip().removesuffix(b"\\")
            if not line.rstrip().endswith(b"\\"):
                keyword, *words = instruction.decode(errors="replace").split() or [""]
                operands = [word for word in words if keyword.upper() == "FROM" and not word.startswith("--")]
                instruction, heredocs = b"", re.findall(rb"(?<!<)<<-?[\"']?([A-Za-z_]\w*)", instruction)
        yield line, operands
