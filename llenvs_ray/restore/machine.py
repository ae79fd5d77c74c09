"""What a dump of processes takes for granted about the machine that it was taken on."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# A program picks its code by these once, as it starts, and would crash where one is gone. CRIU does not check them.
_X86_INSTRUCTIONS = re.compile(
    r"(s?sse|avx|amx|fma|bmi|v?aes|sha|xsave|v?pclmul|rd(rand|seed)).*|popcnt|movbe|adx|f16c|gfni|mpx|pku"
)
_X86_REGISTERS = {"avx", "avx512f", "amx_tile", "mpx", "pku"}
"""Each enlarges what `xsave` writes. libc measures that once too, and would overrun its buffer where one is new."""


@dataclass(frozen=True)
class Machine:
    runtime: str
    kernel: str
    architecture: str
    instructions: tuple[str, ...]

    def why_not_on(self, other: "Machine") -> str | None:
        """Another kernel is worth a try, so that is no reason."""
        if self.runtime != other.runtime:
            return f"the snapshot was taken under {self.runtime}, and {other.runtime} cannot restore it"
        if self.architecture != other.architecture:
            return f"the snapshot was taken on {self.architecture}, and this CPU is {other.architecture}"
        if missing := sorted(set(self.instructions) - set(other.instructions)):
            return f"the snapshot was taken on a CPU with {', '.join(missing[:10])}, which this one lacks"
        if added := sorted(_X86_REGISTERS & (set(other.instructions) - set(self.instructions))):
            return f"the snapshot was taken on a CPU without the registers of {', '.join(added)}, which this one has"
        return None


@cache
def this_machine(runtime: str) -> Machine:
    listed = re.search(r"^(flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    flags = [f for f in listed[2].split() if listed[1] != "flags" or _X86_INSTRUCTIONS.fullmatch(f)] if listed else []
    return Machine(runtime, os.uname().release, os.uname().machine, tuple(sorted(flags)))
