"""The node daemon's end: it keeps the fork server running, and makes calls in its children."""

import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Concatenate, cast

from llenvs_ray.core.errors import DumpRefusedError, MachineError, RuntimeCallError
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS, watched
from llenvs_ray.runtimes.forkserver.link import GREETING, Failure, Link
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.programs import ENV
from llenvs_ray.runtimes.quotas import raise_if_at_a_limit
from llenvs_ray.runtimes.sessions import SOCKETS

SOCKET = "fork.sock"

type Deadline = tuple[float, Callable[[], object] | None]
"""The last two arguments of `watched`."""


class ForkedCall[Result]:
    """A function that runs in a child of the fork server. The two ends can exchange messages before it returns."""

    returncode: int | None = None

    def __init__(self, link: Link, what: str) -> None:
        self.link, self._what = link, what
        if not (greeting := link.connection.recv(GREETING.size)):
            raise RuntimeCallError("The node daemon's fork server is gone.")
        self.pid: int = GREETING.unpack(greeting)[0]
        self._process = kernel.open_process(self.pid)

    def receive(self) -> Any:
        # The child may be killed while a descendant that is stuck in the kernel still holds the connection open.
        (poll := select.poll()).register(self._process, select.POLLIN)
        poll.register(self.link.connection, select.POLLIN)
        poll.poll()
        try:
            if self.link.connection.fileno() not in dict(poll.poll(0)):
                raise EOFError
            message = self.link.receive()
        except (EOFError, OSError) as error:
            raise RuntimeCallError(f"{self._what} gave no answer.") from error
        if isinstance(message, Failure):
            raise_if_at_a_limit(message.message)
            kind = DumpRefusedError if message.is_refused_dump else RuntimeCallError
            raise kind(f"{self._what} failed: {message.message}")
        return message

    def result(self) -> Result:
        """Wait for the function's result. Once this returns, the daemon has adopted the processes that it started."""
        result: Result = self.receive()
        self.wait()
        return result

    def wait(self) -> None:
        (poll := select.poll()).register(self._process, select.POLLIN)
        poll.poll(SHORT_SECONDS * 1000)
        self.returncode = 0

    @contextmanager
    def call[**P, T](
        self,
        what: str,
        deadline: Deadline,
        function: Callable[Concatenate[Link, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Iterator["ForkedCall[T]"]:
        """Have this child, which waits for a request, start `function`. See `ForkServer.call`."""
        self._what = what
        with watched(self, what, *deadline):
            self.link.send((function, args, kwargs))
            yield cast("ForkedCall[T]", self)

    @property
    def has_ended(self) -> bool:
        (poll := select.poll()).register(self._process, select.POLLIN)
        return bool(poll.poll(0))

    def close(self) -> None:
        os.close(self._process)
        self.link.connection.close()


def connect(session: str, what: str) -> ForkedCall[Any]:
    """Have the fork server make a child, which then waits for its request. `what` names the work in errors."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(SHORT_SECONDS)
        connection.connect(str(SOCKETS / session / SOCKET))
        forked = ForkedCall[Any](Link(connection), what)
    except BaseException:
        connection.close()
        raise
    connection.settimeout(None)
    return forked


class ForkServer:
    def __init__(self, session: str) -> None:
        self._session, self._folder, self._lock = session, SOCKETS / session, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ensure_running(self) -> None:
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            self._stop()
            (self._folder / SOCKET).unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(self._folder / SOCKET))
                listener.listen(1024)
                self._process = self._start(listener.fileno())

    @contextmanager
    def call[**P, T](
        self,
        what: str,
        deadline: Deadline,
        function: Callable[Concatenate[Link, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Iterator[ForkedCall[T]]:
        """Start `function` in a new child. `what` names it in errors.

        If the block raises an error, the child is killed with its descendants.
        """
        with closing(self.fork(what)) as child, child.call(what, deadline, function, *args, **kwargs) as forked:
            yield forked

    def fork(self, what: str) -> ForkedCall[Any]:
        """Return a new child that waits for its request. It ends when it is closed."""
        self.ensure_running()
        return connect(self._session, what)

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError):
                process.communicate()

    def _start(self, listener: int) -> subprocess.Popen[bytes]:
        """The server ends when its standard input closes, and so does not outlive a daemon that is killed."""
        try:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(listener), str(self._folder)],
                env=ENV,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener],
                preexec_fn=_protect_interpreter,
            )
        except subprocess.SubprocessError:
            raise MachineError("Containers cannot be isolated, as this user cannot make bind mounts.") from None


def _protect_interpreter() -> None:
    """Put the Python interpreter on a read-only mount.

    A container's `bash` can be a script that names `/proc/self/exe`, and so get a handle on the interpreter that
    started it. On a read-only mount, the file cannot be changed through that handle.
    """
    interpreter = os.path.realpath(sys.executable)
    kernel.unshare_mounts()
    kernel.bind(interpreter, interpreter)
    kernel.make_read_only(interpreter)
