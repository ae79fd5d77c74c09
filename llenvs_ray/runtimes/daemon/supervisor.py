"""The part of a launcher that runs in the node daemon."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llenvs_ray.core.blame import ContainerStatus
from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes import deadlines
from llenvs_ray.runtimes.base import Capture, HostHandle, NamespaceTarget
from llenvs_ray.runtimes.sessions import SOCKETS

if TYPE_CHECKING:
    from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon

REMOVED = "The container was removed."
_LOCK_SECONDS = 10


@dataclass(frozen=True)
class Launched:
    """What the engine needs to know about a container that has started."""

    host_handle: HostHandle
    namespace_target: NamespaceTarget | None
    terminal: Sequence[str]
    """A command for this node that runs its further arguments in the container, as root."""
    terminal_with_tty: Sequence[str] = ()
    """The command to use in place of `terminal` for an interactive shell, if that needs another one."""
    writes_to_root: bool = True
    """Whether the container's writes reach its root filesystem on the node, where the daemon can read them."""
    inherited_bytes: int = 0
    """The size of the layers that it started from."""


class Supervisor[Options](ABC):
    """Starts one container on a root filesystem that the daemon has made, and looks after its processes.

    `Options` is a small picklable value in which the launcher says what to start. The daemon never runs two of
    `start`, `execute`, `status` and `capture` at once for one container, and runs none of them after `stop`.
    """

    def __init__(self, daemon: "NodeDaemon", name: str, options: Options) -> None:
        self.daemon, self.name, self.options = daemon, name, options
        # This path to the container's folder is short, and has no comma, which an OCI runtime could refuse.
        self.folder = SOCKETS / daemon.session / "scratch" / "containers" / name
        self.is_stopped = False
        self._lock, self._unwanted = threading.RLock(), threading.Event()

    @abstractmethod
    def start(self) -> Launched:
        """Start the first process. The root filesystem is at `folder / "root"`.

        Raise `DumpRefusedError` if CRIU refuses to restore a dump.
        """

    @abstractmethod
    def execute(self, argv: Sequence[str], streams: str) -> None:
        """Start a process as root, on the FIFOs in the folder `streams` (see `fifos.open_process_ends`)."""

    @abstractmethod
    def status(self) -> ContainerStatus: ...

    @abstractmethod
    def capture(self, blobs: BlobStore, memory: bool, idle: bool) -> Capture:
        """Take a snapshot, as `Container.capture` describes. Raise `DumpRefusedError` if CRIU refuses the dump."""

    @abstractmethod
    def stop(self) -> None:
        """End the container's processes. This is also called when `start` failed, or never ran."""

    def unblock(self) -> None:  # noqa: B027
        """Make the processes killable while another request still holds the container, for example by thawing them."""

    def delete(self) -> None:  # noqa: B027
        """Delete what a stopped container left outside its folder. The daemon calls this in the background."""

    @staticmethod  # noqa: B027
    def kill_leftovers(session: str) -> None:
        """Kill the processes that a session left behind. This must also work outside the daemon's user namespace."""

    @staticmethod  # noqa: B027
    def delete_leftovers(session: str) -> None:
        """Delete what a session's containers left outside the session's folders."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold the container for one request, so that it is not removed in the middle of a call to another program."""
        with self._lock, deadlines.until(self._unwanted):
            if self.is_stopped:
                raise RuntimeCallError(REMOVED)
            yield

    def interrupt(self) -> None:
        """Cut short the programs that run for this container, because it is about to be removed."""
        self._unwanted.set()

    def shut_down(self) -> None:
        """Call `stop` once, as soon as the request that holds the container has ended."""
        self.interrupt()
        with ExitStack() as locked:
            if self._lock.acquire(timeout=_LOCK_SECONDS):
                locked.callback(self._lock.release)
            else:  # The holder is probably reading the container's files, which can take long.
                self.unblock()
            if not self.is_stopped:
                self.is_stopped = True
                self.stop()
