"""Makes a user namespace with this user's subordinate ids, for a session that has no Podman to make one."""

import os
import pwd
import subprocess
import sys
from pathlib import Path

from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.programs import ENV

_MAP = "read -r _ && newuidmap $PPID 0 $1 1 1 $2 $3 && newgidmap $PPID 0 $4 1 1 $5 $6"


def why_no_subordinate_ids(*, from_files_only: bool) -> str | None:
    """Without `from_files_only`, accept ids from a directory service too, which only Podman can look up."""
    switch = Path("/etc/nsswitch.conf")
    if not from_files_only and switch.exists() and "\nsubid:" in f"\n{switch.read_text()}":
        return None
    missing = [file for file in ("/etc/subuid", "/etc/subgid") if not _range(file)]
    return f"this user has no range in {' and '.join(missing)}; ask for 65,536 ids" if missing else None


def enter() -> None:
    """Become root of new user and mount namespaces. The process must have no other thread."""
    ids = [str(os.geteuid()), *_range("/etc/subuid"), str(os.getegid()), *_range("/etc/subgid")]
    with subprocess.Popen(["sh", "-c", _MAP, "sh", *ids], env=ENV, stdin=subprocess.PIPE) as mapper:
        try:
            os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
        except OSError as error:
            sys.exit(f"this user cannot make a user namespace ({error.strerror})")
        mapper.communicate(b"\n")
    if mapper.returncode:
        sys.exit("newuidmap or newgidmap is missing, or refuses this user's range")
    syscalls.keep_mounts_private()


def _range(file: str) -> list[str]:
    names = (str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name)
    rows = [line.strip().split(":") for line in Path(file).read_text().splitlines()] if Path(file).exists() else []
    return next((row[1:] for row in rows if row[0] in names), [])
