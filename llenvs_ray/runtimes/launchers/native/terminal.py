"""Runs a command in a container on this process's standard streams: `terminal.py SESSION NAME tty|pipes ARGV...`."""

import asyncio
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Sequence
from contextlib import closing, suppress

from llenvs_ray.runtimes.daemon.client import call_daemon
from llenvs_ray.runtimes.forkserver.client import connect
from llenvs_ray.runtimes.forkserver.link import Descriptor
from llenvs_ray.runtimes.launchers.native.starting import Command, run_interactively
from llenvs_ray.runtimes.launchers.native.supervisor import namespace_target


def main(session: str, name: str, has_tty: bool, argv: Sequence[str]) -> int:
    target = asyncio.run(call_daemon(session, namespace_target, name))
    streams = [] if has_tty else [Descriptor(stream) for stream in range(3)]
    with closing(connect(session, "The shell")) as call:
        call.link.send((run_interactively, (target.pid, target.confinement, Command(argv, streams)), {}))
        if has_tty:
            terminal = call.receive()

            def resize(*_: object) -> None:
                termios.tcsetwinsize(terminal, termios.tcgetwinsize(0))

            resize()
            signal.signal(signal.SIGWINCH, resize)
            call.link.send(None)
            _relay(terminal, call.link.connection.fileno())
        return int(call.result())


def _relay(terminal: int, result: int) -> None:
    """Copy between the user's terminal and the container's, until the command's result can be read."""
    before = tty.setraw(0, termios.TCSADRAIN)
    try:
        with suppress(OSError):  # A terminal whose other end has closed gives EIO.
            while (ready := select.select([terminal, 0, result], [], [])[0])[0] != result:
                if not (data := os.read(ready[0], 2**12)):
                    return
                while data:
                    data = data[os.write(1 if ready[0] == terminal else terminal, data) :]
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], sys.argv[3] == "tty", sys.argv[4:]))
