"""Makes a user namespace for a session that has no Podman to make one. It has this user's subordinate ids, if any."""

import os
import pwd
import subprocess
import sys
from pathlib import Path

from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.procfs import text_of
from llenvs_ray.runtimes.programs import ENV, which

_MAP = "read -r _ && newuidmap $PPID 0 $1 1 1 $2 $3 && newgidmap $PPID 0 $4 1 1 $5 $6"
_SWITCHES = {
    "user.max_user_namespaces": ("0", "to raise it"),
    "kernel.unprivileged_userns_clone": ("0", "to set it to 1"),
    "kernel.apparmor_restrict_unprivileged_userns": (
        "1",
        f"to set it to 0, or for an AppArmor profile that allows `userns` to {os.path.realpath(sys.executable)}",
    ),
}
"""The sysctls that keep users from making user namespaces: the value that does, and what to ask for."""


def why_no_subordinate_ids(*, from_files_only: bool) -> str | None:
    """Without `from_files_only`, accept ids from a directory service too, which only Podman can look up."""
    switch = Path("/etc/nsswitch.conf")
    if not from_files_only and switch.exists() and "\nsubid:" in f"\n{switch.read_text()}":
        return None
    if missing := [file for file in ("/etc/subuid", "/etc/subgid") if not _range(file)]:
        return f"this user has no range in {' and '.join(missing)}; ask for 65,536 ids"
    return None if which("newuidmap") else "newuidmap is not installed; ask for it"


def lacks_subordinate_ids() -> bool:
    """Whether a session without Podman has to do with one user."""
    return bool(os.geteuid() and why_no_subordinate_ids(from_files_only=True))


def known_restriction() -> str:
    """Return a sentence on the sysctl that restricts user namespaces here, or nothing."""
    for name, (value, cure) in _SWITCHES.items():
        if text_of(f"/proc/sys/{name.replace('.', '/')}").strip() == value:
            return f"The sysctl {name} is {value}, which restricts user namespaces. Ask an administrator {cure}."
    return ""


def enter(*, one_user: bool) -> None:
    """Become root of new user and mount namespaces. The process must have no other thread."""
    try:
        _enter_alone() if one_user else _enter_with_ranges()
        syscalls.keep_mounts_private()
    except OSError as error:
        sys.exit(f"this user cannot make a user namespace ({error.strerror}).")


def _enter_alone() -> None:
    files = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
    for name, text in files.items():
        kernel.write_file(f"/proc/self/{name}", text)


def _enter_with_ranges() -> None:
    ids = [str(os.geteuid()), *_range("/etc/subuid"), str(os.getegid()), *_range("/etc/subgid")]
    with subprocess.Popen(["sh", "-c", _MAP, "sh", *ids], env=ENV, stdin=subprocess.PIPE) as mapper:
        os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
        mapper.communicate(b"\n")
    if mapper.returncode:
        sys.exit("newuidmap or newgidmap refuses this user's range.")


def _range(file: str) -> list[str]:
    names = (str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name)
    rows = [line.strip().split(":") for line in Path(file).read_text().splitlines()] if Path(file).exists() else []
    return next((row[1:] for row in rows if row[0] in names), [])
