"""Compiles the seccomp section of an OCI spec with libseccomp, as the container's runtime did."""

import ctypes
import errno
import json
import tempfile
from functools import lru_cache
from typing import Any

from llenvs_ray.core.errors import MachineError

_ACTIONS = {
    "KILL": 0,
    "KILL_THREAD": 0,
    "KILL_PROCESS": 0x80000000,
    "TRAP": 0x30000,
    "ERRNO": 0x50000,
    "LOG": 0x7FFC0000,
    "ALLOW": 0x7FFF0000,
}
_OPTIMIZE, _BINARY_TREE = 8, 2
_OPERATORS = ("NE", "LT", "LE", "EQ", "GE", "GT", "MASKED_EQ")


class _Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


@lru_cache(16)
def compile_filter(section: str) -> bytes:
    """Return the BPF program for a section, which is given as JSON so that equal sections are compiled once."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise MachineError("Tests cannot run under the container's seccomp filter. Install libseccomp.") from None
    profile = json.loads(section)
    default = _action(profile["defaultAction"], profile.get("defaultErrnoRet"))
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(default)))
    try:
        library.seccomp_attr_set(context, _OPTIMIZE, _BINARY_TREE)  # The kernel loads such a program faster.
        for name in profile.get("architectures") or ():
            library.seccomp_arch_add(context, library.seccomp_arch_resolve_name(name[10:].lower().encode()))
        for rule in profile.get("syscalls") or ():
            if (action := _action(rule["action"], rule.get("errnoRet"))) != default:
                _add_rule(library, context, action, rule)
        with tempfile.TemporaryFile() as file:
            if library.seccomp_export_bpf(context, file.fileno()):
                raise MachineError("libseccomp cannot compile the container's seccomp filter.")
            file.seek(0)
            return file.read()
    finally:
        library.seccomp_release(context)


def _action(name: str, error: int | None) -> int:
    """An action that needs a listener or a tracer refuses the call, as it does when there is none."""
    code = _ACTIONS.get(name.removeprefix("SCMP_ACT_"), _ACTIONS["ERRNO"])
    return code | (errno.EPERM if error is None else error) if code == _ACTIONS["ERRNO"] else code


def _add_rule(library: ctypes.CDLL, context: ctypes.c_void_p, action: int, rule: dict[str, Any]) -> None:
    tests = [
        _Comparison(arg["index"], _OPERATORS.index(arg["op"][9:]) + 1, arg["value"], arg.get("valueTwo", 0))
        for arg in rule.get("args") or ()
    ]
    # Several tests of one argument are alternatives, and tests of different arguments must all hold.
    groups = [tests] if len({test.index for test in tests}) == len(tests) else [[test] for test in tests]
    for name in rule["names"]:
        if (number := library.seccomp_syscall_resolve_name(name.encode())) == -1:
            continue  # The call is newer than this libseccomp.
        for group in groups:
            array = (_Comparison * len(group))(*group)
            status = library.seccomp_rule_add_array(context, ctypes.c_uint32(action), number, len(group), array)
            if status not in (0, -errno.EEXIST):
                raise MachineError(f"libseccomp refuses the container's seccomp rule for {name}.")
