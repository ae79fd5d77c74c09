"""The server that forks a grading helper for each connection. Its arguments are `LISTENER_FD ADDRESS`."""

import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress

from llenvs_ray.runtimes.isolation import kernel
from llenvs_ray.runtimes.isolation.helper import serve


def main(listener: socket.socket) -> None:
    # Go back to the daemon's mount namespace. The first one only served to make the interpreter read-only.
    with open(f"/proc/{os.getppid()}/ns/mnt", "rb") as daemons:
        os.setns(daemons)
    os.umask(0o22)
    kernel.leave_session_keyring()
    inotify = kernel.open_inotify()  # All helpers share it, because a user may have only 128.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A helper's root is the container's, from which an import would run the policy's code.
    sys.meta_path.clear()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with suppress(BlockingIOError):
            os.read(inotify, 2**16)
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    listener.close()
                    serve(connection, inotify)
                except ConnectionError:
                    pass
                except BaseException as error:
                    sys.stderr.writelines(traceback.format_exception_only(error))
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
