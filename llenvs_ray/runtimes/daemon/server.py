"""The daemon's end of its socket.

A connection carries one pickled request and one pickled reply. A request is a function, which pickle sends by name,
with its arguments. Pickle is safe here because the socket lies in a folder that only the engine's user can enter, and
that no container mounts.
"""

import pickle
import socketserver
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from llenvs_ray.core.errors import DumpRefusedError, LlenvsError, MachineError, RuntimeCallError
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon

SOCKET_NAME = "daemon.sock"
_PASSED_ON = (MachineError, DumpRefusedError)


@dataclass(frozen=True)
class FailedRequest:
    """The reply to a request that raised an expected error."""

    message: str
    kind: type[LlenvsError]
    """The class that the caller raises."""


def serve_in_background(daemon: NodeDaemon, address: Path) -> None:
    """Answer each request in a thread of its own."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            try:
                function, args, kwargs = pickle.load(self.rfile)
            except (EOFError, pickle.UnpicklingError):  # The caller was cancelled before it sent its request.
                return
            try:
                reply = function(daemon, *args, **kwargs)
            except (LlenvsError, OSError) as error:
                kind = next((each for each in _PASSED_ON if isinstance(error, each)), RuntimeCallError)
                reply = FailedRequest(str(error), kind)
            self.wfile.write(pickle.dumps(reply))

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True
        request_queue_size = 1024

        def handle_error(self, request: object, client_address: object) -> None:
            if not isinstance(sys.exception(), ConnectionError):  # A caller may die before it gets its reply.
                super().handle_error(request, client_address)  # type: ignore[arg-type]

    threading.Thread(target=Server(str(address), Handler).serve_forever, daemon=True).start()
