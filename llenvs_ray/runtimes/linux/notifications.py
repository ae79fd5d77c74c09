"""Seccomp filters that pass system calls to another process, which answers them."""

import ctypes
import fcntl
import struct
from collections.abc import Sequence
from typing import NamedTuple

from llenvs_ray.runtimes.linux import kernel

LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
NOTIFY, ALLOW, SUCCEED = 0x7FC00000, 0x7FFF0000, 0x50000
"""What a filter can return. `SUCCEED` skips the call, which then returns 0."""
_SET_FILTER, _WITH_LISTENER, _RECEIVE, _RESPOND, _LET_THROUGH = 1, 8, 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QI4xi12x6Q")

type Instruction = tuple[int, int, int, int]
"""A BPF operation, how far to jump if its test holds and if not, and its operand."""


class Notification(NamedTuple):
    id: int
    pid: int
    call: int
    arguments: Sequence[int]


def encode(program: Sequence[Instruction]) -> bytes:
    return b"".join(struct.pack("HBBI", *each) for each in program)


def load_filter(program: Sequence[Instruction]) -> int:
    """Put this process and its later children under a filter, and return the descriptor that gets its notifications."""
    code = ctypes.create_string_buffer(encode(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return kernel.older_call("seccomp", _SET_FILTER, _WITH_LISTENER, header)


def receive(listener: int) -> Notification:
    """Like `respond`, this raises `FileNotFoundError` if the caller has been killed."""
    fcntl.ioctl(listener, _RECEIVE, buffer := bytearray(_NOTIFICATION.size))
    number, pid, call, *arguments = _NOTIFICATION.unpack(buffer)
    return Notification(number, pid, call, arguments)


def respond(listener: int, notification: Notification, result: int | None) -> None:
    """Have the call return `result` without being made. With None, the kernel makes it."""
    fcntl.ioctl(
        listener, _RESPOND, struct.pack("QqiI", notification.id, result or 0, 0, _LET_THROUGH * (result is None))
    )
