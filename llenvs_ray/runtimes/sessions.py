"""A session is one opening of the runtime. Its name is on all that it creates, and says whether its process lives."""

import os
import re
import secrets
from pathlib import Path

from llenvs_ray.core.ids import digest

LABEL = "llenvs-ray.session"
SOCKETS = Path("/tmp")
"""Socket paths must be short and on this node, whatever TMPDIR says."""
_NAME = re.compile(r"llenvs-ray-(?P<pid>\d+)-(?P<node>[0-9a-f]{4})(?P<birth>[0-9a-f]{4})[0-9a-f]{4}")


def new_session() -> str:
    return f"llenvs-ray-{os.getpid()}-{_node()}{_birth(os.getpid())}{secrets.token_hex(2)}"


def is_abandoned(name: str) -> bool:
    """True only for a session of this node whose process has ended."""
    match = _NAME.fullmatch(name)
    return bool(match and match["node"] == _node() and match["birth"] != _birth(int(match["pid"])))


def _node() -> str:
    return digest(os.uname().nodename, os.readlink("/proc/self/ns/pid"))[:4]


def _birth(pid: int) -> str | None:
    """Tells a process from a later one with the same id."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == b"Z" else digest(int(fields[18]))[:4]
