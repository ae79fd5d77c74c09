"""Runs CRIU as a child process, and talks to it in its RPC protocol. This runs in a child of the fork server."""

import os
import re
import socket
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from llenvs_ray.core.errors import DumpRefusedError
from llenvs_ray.runtimes.criu import images
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.linux.confinement import fork_and_exec

DUMP, RESTORE = 1, 2
LOG, KILLED = "criu.log", "it was killed by signal"
# The numbers of a request's type, and of fields in CRIU's messages.
_NOTIFY = 6
_TYPE, _REQUEST_OPTIONS, _REQUEST_GO_ON = 1, 2, 3
_IMAGES_DESCRIPTOR, _PID, _LOG_LEVEL, _LOG_FILE, _NOTIFICATIONS, _IMAGES_FOLDER = 1, 2, 9, 10, 12, 68
_RESPONSE_SUCCESS, _RESPONSE_NOTIFICATION, _NOTIFICATION_NAME, _NOTIFICATION_PID = 2, 5, 1, 2
_NO_DESCRIPTOR, _WARNINGS = 2**64 - 1, 2
_FLAGS = ("--no-default-config", "--unprivileged", "--network-lock=skip", "--manage-cgroups=ignore", "--weak-sysctls")
_ERROR = re.compile(r"Error \(.*?\): (?!rlimit: Can't setup)(.*)")  # CRIU carries on after an rlimit error.


class CriuCall(NamedTuple):
    program: str
    session_folder: str
    images: str
    """The folder of the dump's image files."""
    work: str
    """An empty folder for CRIU's log."""
    flags: Sequence[str]


def mount_feature_cache(session_folder: str) -> None:
    """CRIU tests the kernel's features at each start, unless it can keep the results on a tmpfs."""
    os.makedirs(folder := f"{session_folder}/criu", exist_ok=True)
    kernel.mount_tmpfs(folder)


def notifications(
    call: CriuCall, action: int, fork: Callable[[], int] = os.fork, before_exec: Callable[[], None] | None = None
) -> Generator[tuple[str, int]]:
    """Have CRIU dump or restore. Yield the name of each stage that it waits at, with the id of the first process.

    Raises `DumpRefusedError` with CRIU's reasons if it gives up, and `OSError` if it is killed.
    """
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    log = os.open(f"{call.work}/{LOG}", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

    def become_criu() -> None:
        if before_exec:
            before_exec()
        os.dup2(log, 2)
        os.dup2(theirs.fileno(), 0)
        argv = [call.program, *_FLAGS, *call.flags, f"--work-dir={call.work}", "swrk", "0"]
        # CRIU looks for plugins in the container's root. Nobody can put one in this folder.
        variables = {"XDG_RUNTIME_DIR": f"{call.session_folder}/criu", "CRIU_LIBS_DIR": "/proc/self/ns"}
        os.execve(call.program, argv, variables | {"PATH": os.defpath})

    with theirs:
        pid = fork_and_exec(become_criu, fork)
    options: images.CriuMessage = {
        _IMAGES_DESCRIPTOR: [_NO_DESCRIPTOR],
        _IMAGES_FOLDER: [os.fsencode(call.images)],
        _PID: [1],
        _LOG_FILE: [LOG.encode()],
        _LOG_LEVEL: [_WARNINGS],
        _NOTIFICATIONS: [True],
    }
    response: images.CriuMessage = {}
    try:
        ours.send(images.encode({_TYPE: [action], _REQUEST_OPTIONS: [images.encode(options)]}))
        while images.number(response := images.decode(ours.recv(2**16)), _TYPE) == _NOTIFY:
            stage = images.decode(images.data(response, _RESPONSE_NOTIFICATION))
            yield images.data(stage, _NOTIFICATION_NAME).decode(), images.number(stage, _NOTIFICATION_PID)
            ours.send(images.encode({_TYPE: [_NOTIFY], _REQUEST_GO_ON: [True]}))
    except ConnectionError:
        response = {}
    finally:
        ours.close()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status < 0:
        raise OSError(f"{KILLED} {-status}")
    if not images.number(response, _RESPONSE_SUCCESS):
        text = os.pread(log, 2**20, 0).decode(errors="replace")
        raise DumpRefusedError(
            "; ".join(_ERROR.findall(text)[:2]) or text.strip()[-300:] or f"it ended with status {status}"
        )
