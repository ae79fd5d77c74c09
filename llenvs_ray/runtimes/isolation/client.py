"""The engine's connection to the helper of one grading."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import IO

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.base import NamespaceTarget
from llenvs_ray.runtimes.daemon.client import call_daemon
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.forkserver import link
from llenvs_ray.runtimes.forkserver.client import SOCKET
from llenvs_ray.runtimes.isolation.helper import serve
from llenvs_ray.runtimes.isolation.settings import IsolationSettings
from llenvs_ray.runtimes.sessions import SOCKETS

_REQUEST_SECONDS = 600
_CHUNK = 2**18


class IsolatedView:
    """The container as the verifier sees it. What fails inside the container raises `OSError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, max_output: int) -> None:
        self._reader, self._writer, self._max_output = reader, writer, max_output
        self._turn = asyncio.Lock()

    async def execute(
        self, argv: Sequence[str], *, timeout: float, user: str, cwd: str, env: Mapping[str, str]
    ) -> tuple[int | None, str]:
        arguments = {"argv": argv, "user": user, "cwd": cwd, "env": env, "timeout": timeout, "limit": self._max_output}
        status, output = await self.ask(["execute", arguments], seconds=timeout)
        return status, output.decode(errors="replace")

    async def unpack(self, archive: IO[bytes], target: str) -> None:
        await self.ask(["unpack", {"target": target, "size": archive.seek(0, os.SEEK_END)}], archive)

    async def read(self, path: str, count: int) -> bytes | None:
        status, content = await self.ask(["read", {"path": path, "count": count}])
        return None if status else content

    async def make_executable(self, path: str) -> None:
        await self.ask(["make_executable", {"path": path}])

    async def ask(
        self, request: object, payload: IO[bytes] | None = None, seconds: float = 0
    ) -> tuple[int | None, bytes]:
        """Send a request, or with None only read the helper's first reply.

        A cancelled request still runs to its end, so that its reply is not taken for the next one's.
        """
        exchange = asyncio.create_task(self._exchange(request, payload, seconds))
        exchange.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(exchange)

    async def _exchange(self, request: object, payload: IO[bytes] | None, seconds: float) -> tuple[int | None, bytes]:
        try:
            async with self._turn, asyncio.timeout(seconds + _REQUEST_SECONDS):
                if request:
                    self._writer.write(json.dumps(request).encode() + b"\n")
                else:
                    await self._reader.readexactly(link.GREETING.size)
                if payload:
                    payload.seek(0)
                    while chunk := payload.read(_CHUNK):
                        self._writer.write(chunk)
                        await self._writer.drain()
                reply = json.loads(await self._reader.readline())
                content = await self._reader.readexactly(reply.get("size", 0))
        except (OSError, EOFError, ValueError) as error:
            self._writer.close()
            raise RuntimeCallError("The process that isolates the tests gave no answer.") from error
        if reply.get("is_outside"):
            raise RuntimeCallError(f"The tests cannot be isolated, which takes Linux 5.2 or later: {reply['error']}.")
        if "error" in reply:
            raise OSError(reply["error"])
        return reply["status"], content


@asynccontextmanager
async def isolated_view(
    namespace_target: NamespaceTarget, *, shows_tests: bool, oom_score: int, max_output: int
) -> AsyncIterator[IsolatedView]:
    """Yield the verifier's view of a container. On exit, the verifier's processes and private files are removed."""
    session, name, pid, confinement = namespace_target
    folder = f"{SOCKETS}/{session}/scratch/containers/{name}/grading"
    reader, writer = await _connect(session)
    with closing(writer):
        writer.write(
            link.encode((serve, (IsolationSettings(pid, confinement, folder, shows_tests, oom_score),), {}))[0]
        )
        view = IsolatedView(reader, writer, max_output)
        await view.ask(None)
        try:
            yield view
        except Exception:
            with suppress(OSError, RuntimeCallError):
                await view.ask(["close", {}])
            raise
        if (await view.ask(["close", {}]))[0]:
            raise OSError("/tests or /logs/verifier was moved or removed while the tests ran")


async def _connect(session: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    with suppress(OSError):
        return await asyncio.open_unix_connection(SOCKETS / session / SOCKET)
    await call_daemon(session, NodeDaemon.start_fork_server)
    try:
        return await asyncio.open_unix_connection(SOCKETS / session / SOCKET)
    except OSError as error:
        raise RuntimeCallError(f"The process that isolates the tests is gone ({error.strerror}).") from error
