"""Records what a dump of processes assumes about its machine, so that it is not restored on one that differs."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# A program checks for these CPU features once, as it starts, and would crash on a CPU without one. CRIU ignores them.
_X86_INSTRUCTIONS = re.compile(
    r"(s?sse|avx|amx|fma|bmi|v?aes|sha|xsave|v?pclmul|rd(rand|seed)).*|popcnt|movbe|adx|f16c|gfni|mpx|pku"
)
_X86_REGISTERS = {"avx", "avx512f", "amx_tile", "mpx", "pku"}
"""Each of these enlarges what `xsave` writes. libc sizes its buffer once, and would overrun it on a CPU with more."""


@dataclass(frozen=True)
class Machine:
    runtime: str
    kernel: str
    architecture: str
    instructions: tuple[str, ...]

    def why_not_on(self, other: "Machine") -> str | None:
        """Say why a dump from this machine cannot be restored on `other`. A different kernel is worth a try."""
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
