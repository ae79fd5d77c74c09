"""Keeps a container from using devices other than the usual ones, even if its image brings a file for one."""

import ctypes
import os
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from llenvs_ray.runtimes.linux import kernel

_ANY = -1
_ACCESS, _KINDS = {"m": 1, "r": 2, "w": 4}, {"b": 1, "c": 2}
_LOAD_PROGRAM, _ATTACH_PROGRAM, _DEVICE_PROGRAM, _DEVICE_HOOK, _ALLOW_MULTIPLE = 5, 8, 15, 6, 2
_LOAD_WORD, _AND, _MOVE, _MOVE_REGISTER, _SHIFT_RIGHT, _SKIP_UNLESS, _EXIT = 0x61, 0x57, 0xB7, 0xBF, 0x77, 0x55, 0x95


class _Rule(NamedTuple):
    kind: str
    major: int = _ANY
    minor: int = _ANY
    access: str = "rwm"


_ALWAYS_ALLOWED = (
    *(_Rule(kind, access="m") for kind in _KINDS),
    *(_Rule("c", 1, minor) for minor in (3, 5, 7, 8, 9)),  # null, zero, full, random and urandom.
    *(_Rule("c", 5, 0), _Rule("c", 5, 2), _Rule("c", 136)),  # tty, ptmx and the pseudoterminals.
)


def restrict(cgroup: str, spec_rules: Sequence[Mapping[str, Any]], *, is_v1: bool) -> None:
    """Deny all devices but the usual ones and those that an OCI spec's rules allow."""
    rules = _ALWAYS_ALLOWED + tuple(
        _Rule(kind, rule.get("major", _ANY), rule.get("minor", _ANY), rule["access"])
        for rule in spec_rules
        for kind in _KINDS
        if rule["allow"] and rule.get("type", "a") in ("a", kind)
    )
    folder = os.open(cgroup, os.O_DIRECTORY)
    try:
        if is_v1:
            kernel.write_file("devices.deny", "a", folder)
            for kind, major, minor, access in rules:
                kernel.write_file("devices.allow", f"{kind} {major}:{minor} {access}".replace(str(_ANY), "*"), folder)
        else:
            request = struct.pack("4I", folder, _loaded_program(rules), _DEVICE_HOOK, _ALLOW_MULTIPLE)
            kernel.older_call("bpf", _ATTACH_PROGRAM, request, len(request))
    finally:
        os.close(folder)


@cache
def _loaded_program(rules: tuple[_Rule, ...]) -> int:
    """Cgroups v2 asks an eBPF program. It gets three words: the access and kind, the major and the minor number."""
    program = [_instruction(_LOAD_WORD, 2 + word, source=1, offset=4 * word) for word in range(3)]
    program += [
        _instruction(_MOVE_REGISTER, 5, source=2),
        _instruction(_SHIFT_RIGHT, 5, 16),
        _instruction(_AND, 2, 0xFFFF),
    ]
    for rule in rules:
        forbidden = sum(bit for letter, bit in _ACCESS.items() if letter not in rule.access)
        program += [_instruction(_MOVE_REGISTER, 1, source=5), _instruction(_AND, 1, forbidden)]
        tests = [test for test in ((1, 0), (2, _KINDS[rule.kind]), (3, rule.major), (4, rule.minor)) if test[1] != _ANY]
        program += [_instruction(_SKIP_UNLESS, *test, offset=len(tests) + 1 - done) for done, test in enumerate(tests)]
        program += [_instruction(_MOVE, 0, 1), _instruction(_EXIT)]
    program += [_instruction(_MOVE, 0, 0), _instruction(_EXIT)]
    code, licence = ctypes.create_string_buffer(b"".join(program)), ctypes.create_string_buffer(b"")
    request = struct.pack("IIQQ", _DEVICE_PROGRAM, len(program), ctypes.addressof(code), ctypes.addressof(licence))
    return kernel.older_call("bpf", _LOAD_PROGRAM, request, len(request))


def _instruction(code: int, register: int = 0, value: int = 0, *, source: int = 0, offset: int = 0) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | register, offset, value)
