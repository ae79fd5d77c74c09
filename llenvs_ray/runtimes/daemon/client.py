"""The engine's end of a node daemon's socket."""

import asyncio
import pickle
import secrets
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate

from llenvs_ray.core.errors import MachineError, RuntimeCallError
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.daemon.server import SOCKET_NAME, FailedRequest
from llenvs_ray.runtimes.daemon.settings import DaemonSettings
from llenvs_ray.runtimes.deadlines import LONG_SECONDS, STALL_SECONDS
from llenvs_ray.runtimes.sessions import SOCKETS

_MOST_MISSED_PINGS = 2


@dataclass(frozen=True)
class DaemonClient:
    """A handle on one session's daemon. It can be pickled, and used by any process on the same node."""

    session: str
    settings: DaemonSettings
    why_no_layers: str | None = None
    """Why the daemon can make no root filesystems on this node, or None if it can."""
    owner: str = "main"
    """Goes into the names of new containers, so that those of a worker that died can be found."""

    @property
    def folder(self) -> Path:
        return SOCKETS / self.session

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    def name_prefix(self, owner: str) -> str:
        return f"{self.session}-{owner}-"

    def new_container_name(self) -> str:
        return self.name_prefix(self.owner) + secrets.token_hex(4)

    async def call[**P, T](
        self, request: Callable[Concatenate[NodeDaemon, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `request(daemon, *args, **kwargs)` in the daemon, and return its result.

        `request` is a method of `NodeDaemon`, or a module-level function that takes the daemon first. For example:
        `await client.call(NodeDaemon.status, name)`. A `MachineError` or a `DumpRefusedError` in the daemon is raised
        again here, and every other failure is raised as a `RuntimeCallError`.
        """
        return await call_daemon(self.session, request, *args, **kwargs)


async def call_daemon[**P, T](
    session: str, request: Callable[Concatenate[NodeDaemon, P], T], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Like `DaemonClient.call`, for a caller that has only the session's name."""
    message = pickle.dumps((request, args, kwargs))
    try:
        reader, writer = await asyncio.open_unix_connection(SOCKETS / session / SOCKET_NAME)
    except OSError as error:
        raise MachineError(f"The engine's node daemon is gone ({error.strerror}). Run the job again.") from None
    try:
        writer.write(message)
        reply: T | FailedRequest = pickle.loads(await _read_reply(session, reader))
    except (ConnectionError, EOFError, pickle.UnpicklingError) as error:
        raise RuntimeCallError("the node daemon gave no answer") from error
    finally:
        writer.close()
    if isinstance(reply, FailedRequest):
        raise reply.kind(reply.message)
    return reply


async def _read_reply(session: str, reader: asyncio.StreamReader) -> bytes:
    """The daemon's own calls have deadlines, so wait for as long as it answers pings."""
    missed, parts = 0, []
    for _ in range(int(2 * LONG_SECONDS // STALL_SECONDS) + 1):
        with suppress(TimeoutError):
            async with asyncio.timeout(STALL_SECONDS):
                while part := await reader.read(2**20):
                    parts.append(part)
                return b"".join(parts)
        missed = 0 if await _answers_ping(session) else missed + 1
        if missed == _MOST_MISSED_PINGS:
            break
    raise MachineError("The engine's node daemon does not answer. Run the job again.")


async def _answers_ping(session: str) -> bool:
    with suppress(OSError):
        async with asyncio.timeout(STALL_SECONDS / 3):
            reader, writer = await asyncio.open_unix_connection(SOCKETS / session / SOCKET_NAME)
            with closing(writer):
                writer.write(pickle.dumps((NodeDaemon.ping, (), {})))
                return bool(await reader.read())
    return False
