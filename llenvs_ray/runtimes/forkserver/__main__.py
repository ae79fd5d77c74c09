"""The fork server's process. Its arguments are `LISTENER_FD SESSION_FOLDER`.

A connection's child first sends its process id. It then receives a function with its arguments, calls it with the link
as the first argument, and sends the result.
"""

import gc
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

# A child cannot import, so every module that defines a request is loaded here.
import llenvs_ray.runtimes.criu.dumping
import llenvs_ray.runtimes.launchers.native.starting  # noqa: F401
from llenvs_ray.core.errors import DumpRefusedError
from llenvs_ray.runtimes.criu import rpc
from llenvs_ray.runtimes.forkserver.link import GREETING, Failure, Link
from llenvs_ray.runtimes.isolation.helper import shared_inotify
from llenvs_ray.runtimes.linux import kernel, one_user


def main(listener: socket.socket, session_folder: str) -> None:
    os.umask(0o22)
    kernel.leave_session_keyring()
    if (marks := Path(session_folder, one_user.MARKS)).exists():
        one_user.stand_in_for_other_users(marks)
    rpc.mount_feature_cache(session_folder)
    inotify = shared_inotify()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):  # A caller may have ignored them.
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A child's root may be a container's, from which an import would run the policy's code.
    sys.meta_path.clear()
    gc.freeze()  # Otherwise a child's collector would write to every page, and so copy it.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with suppress(BlockingIOError):
            os.read(inotify, 2**16)
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    listener.close()
                    _answer(Link(connection))
                finally:
                    os._exit(0)


def _answer(link: Link) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    link.connection.sendall(GREETING.pack(os.getpid()))
    try:
        result = link.receive_call()
    except Exception as error:
        result = Failure(repr(error) if isinstance(error, LookupError) else str(error), type(error) is DumpRefusedError)
    link.send(result)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
