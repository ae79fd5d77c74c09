"""Stands in for other users where a container can have only root, because its user has no subuid range.

There, the kernel refuses to give a file or a process to another id. A seccomp filter reports such calls to a process
that lets them succeed without effect. That is all that a package manager needs. After any other program has made such a
call, the container is not what it would be elsewhere, so a file named after it appears in the folder `MARKS`.
"""

import os
import re
import select
import signal
import socket
from contextlib import suppress
from pathlib import Path

from llenvs_ray.runtimes.linux import kernel, notifications
from llenvs_ray.runtimes.linux.notifications import ALLOW, JUMP_IF_EQUAL, LOAD_WORD, NOTIFY, RETURN, SUCCEED
from llenvs_ray.runtimes.procfs import count_in, text_of

MARKS = "other-users"
"""Only such a session has this in its folder. Each file holds the name of the program that wanted another user."""
_ID_ARGUMENTS = {
    "x86_64": {92: (1, 2), 93: (1, 2), 94: (1, 2), 260: (2, 3), 105: (0,), 106: (0,), 122: (0,), 123: (0,)}
    | {113: (0, 1), 114: (0, 1), 117: (0, 1, 2), 119: (0, 1, 2)},
    "aarch64": {55: (1, 2), 54: (2, 3), 146: (0,), 144: (0,), 151: (0,), 152: (0,)}
    | {145: (0, 1), 143: (0, 1), 147: (0, 1, 2), 149: (0, 1, 2)},
}
"""For the chown, setuid and setgid families, by their numbers: the arguments that are ids."""
_ARCHITECTURE_AND_SETGROUPS = {"x86_64": (0xC000003E, 116), "aarch64": (0xC00000B7, 159)}
_UNCHANGED = 0xFFFFFFFF
_PACKAGE_MANAGERS = {"apt", "apt-get", "dpkg", "rpm", "dnf", "microdnf", "yum", "apk"}
_CONTAINER = re.compile(r"/containers/([^/ ]+)/binds/")


def is_supported() -> bool:
    return os.uname().machine in _ID_ARGUMENTS


def stand_in_for_other_users(marks: Path) -> None:
    """Put this process and its later children under the filter. Its helper ends with the last of them."""
    ours, helpers = socket.socketpair()
    if os.fork():
        with ours, helpers:
            socket.send_fds(ours, [b"."], [listener := notifications.load_filter(_program(NOTIFY))])
            os.close(listener)
        return
    try:
        os.closerange(0, helpers.fileno())
        os.closerange(helpers.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        _, (listener,), _, _ = socket.recv_fds(helpers, 1, 1)
        (poll := select.poll()).register(listener, select.POLLIN)
        while not poll.poll()[0][1] & select.POLLHUP:
            with suppress(OSError):  # The caller has been killed.
                _mark_container((call := notifications.receive(listener)).pid, marks)
                notifications.respond(listener, call, 0)
    finally:
        os._exit(0)


def ignore_other_users() -> None:
    """Like `stand_in_for_other_users`, but nothing is reported. It is for a program that unpacks an image."""
    kernel.load_seccomp(notifications.encode(_program(SUCCEED)))


def _program(for_other_ids: int) -> list[notifications.Instruction]:
    """A call whose ids are all 0 or unchanged is made as usual. No such namespace may set supplementary groups."""
    architecture, setgroups = _ARCHITECTURE_AND_SETGROUPS[machine := os.uname().machine]
    program = [(LOAD_WORD, 0, 0, 4), (JUMP_IF_EQUAL, 1, 0, architecture), (RETURN, 0, 0, ALLOW), (LOAD_WORD, 0, 0, 0)]
    program += [(JUMP_IF_EQUAL, 0, 1, setgroups), (RETURN, 0, 0, SUCCEED)]
    for number, arguments in _ID_ARGUMENTS[machine].items():
        program.append((JUMP_IF_EQUAL, 0, 4 * len(arguments) + 1, number))
        for index in arguments:
            program += [(LOAD_WORD, 0, 0, 16 + 8 * index), (JUMP_IF_EQUAL, 2, 0, 0), (JUMP_IF_EQUAL, 1, 0, _UNCHANGED)]
            program.append((RETURN, 0, 0, for_other_ids))
        program.append((RETURN, 0, 0, ALLOW))
    return [*program, (RETURN, 0, 0, ALLOW)]


def _mark_container(pid: int, marks: Path) -> None:
    """A process that has changed its root does not show the container's mounts, but one of its ancestors does."""
    programs, container = [], None
    while pid > 1 and (status := text_of(f"/proc/{pid}/status")):
        if found := _CONTAINER.search(text_of(f"/proc/{pid}/mountinfo")):
            container = found[1]
        elif container:
            break
        programs.append(text_of(f"/proc/{pid}/comm").strip())
        pid = count_in(status, "PPid:")
    if container and _PACKAGE_MANAGERS.isdisjoint(programs):
        try:
            if not (marks / container).exists():
                (marks / container).write_text(programs[0])
        except OSError:  # The container must not go on unmarked. This way it counts as lost by the machine.
            with suppress(OSError, ValueError):
                os.kill(int(text_of(marks.parent / "scratch/containers" / container / "pid")), signal.SIGKILL)
