"""Names for sessions. A session is one opening of a runtime by one process.

Everything that a session creates carries its name, and the name shows whether that process is still alive.
"""

import os
import re
import secrets
from pathlib import Path

from llenvs_ray.core.ids import digest

LABEL = "llenvs-ray.session"
SOCKETS = Path("/tmp")
"""Where sessions have their folders. A socket's path must be short and node-local, whatever TMPDIR says."""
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
    """Return a hash of a process's start time, which tells it from a later process with the same id."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == b"Z" else digest(int(fields[18]))[:4]
