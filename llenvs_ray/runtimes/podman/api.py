"""Async calls to a session's private Podman API service."""

import asyncio
import json
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

from llenvs_ray.core.errors import MachineError, RuntimeCallError
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS
from llenvs_ray.runtimes.quotas import raise_if_at_a_limit
from llenvs_ray.runtimes.sessions import SOCKETS

_CALLS_AT_ONCE = 64
_CALL_TIMEOUT = 5 * SHORT_SECONDS
_RESTART_SECONDS = 15
_threads = ThreadPoolExecutor(_CALLS_AT_ONCE, "podman")


class NotFoundError(RuntimeCallError):
    pass


class ExecPipe:
    """An exec's output, in Podman's framing: a stream number, three zeros, a length and the bytes."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self) -> tuple[int, bytes]:
        try:
            stream, length = struct.unpack(">B3xI", await self._reader.readexactly(8))
            return stream, await self._reader.readexactly(length)
        except ConnectionError as error:
            raise EOFError from error

    def close(self) -> None:
        self._writer.transport.abort()


class PodmanAPI:
    def __init__(self, session: str) -> None:
        from podman import PodmanClient  # It takes long to import, and most workers never call Podman.

        self._sockets = SOCKETS / session
        self._api = PodmanClient(base_url=f"unix://{self._sockets}/podman.sock", max_pool_size=_CALLS_AT_ONCE).api
        self._api.trust_env = False

    async def request(self, method: str, path: str, body: object = None, **params: object) -> Any:
        from podman.errors import APIError

        options = {"data": json.dumps(body)} if body else {}
        call = partial(getattr(self._api, method), path, params=params, timeout=_CALL_TIMEOUT, **options)
        for tries_left in reversed(range(3 if method in ("get", "delete") else 1)):  # These two are safe to repeat.
            try:
                response = await asyncio.get_running_loop().run_in_executor(_threads, call)
                # Podman can panic on a look-up while another process changes its store. The service survives that.
                if response.status_code != 500 or b"runtime error" not in response.content:
                    break
            except APIError as error:
                (await self._connect())[1].close()
                if not tries_left:
                    raise RuntimeCallError(f"Podman did not answer {path}: {error.__cause__ or error}") from error
        if response.status_code >= 400:
            is_json = response.content.startswith(b"{")
            output = response.json().get("message") if is_json else response.text
            raise_if_at_a_limit(str(output))
            kind = NotFoundError if response.status_code == 404 else RuntimeCallError
            raise kind(f"Podman: {output}")
        return response.json() if response.content.strip() else None

    async def start_exec(self, exec_id: str) -> ExecPipe:
        """podman-py cannot stream an exec without holding a thread, so this one request is written by hand."""
        reader, writer = await self._connect()
        writer.write(
            f"POST /v4.0.0/libpod/exec/{exec_id}/start HTTP/1.1\r\nHost: podman\r\nConnection: Upgrade\r\n"
            "Upgrade: tcp\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}".encode()
        )
        try:
            async with asyncio.timeout(_CALL_TIMEOUT):
                status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].decode()
        except (EOFError, ConnectionError, TimeoutError):
            status = "no answer"
        if status.split()[1] not in ("101", "200"):
            writer.close()
            raise RuntimeCallError(f"Podman did not start a process in the container: {status}")
        return ExecPipe(reader, writer)

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Connect to the service, and wait for it if the node daemon is starting it again."""
        deadline = time.monotonic() + _RESTART_SECONDS
        while True:
            try:
                return await asyncio.open_unix_connection(self._sockets / "podman.sock")
            except OSError as error:
                if time.monotonic() > deadline:
                    raise MachineError(f"Podman's service does not start again ({error.strerror}).") from None
            await asyncio.sleep(0.1)


@lru_cache(16)
def podman_api(session: str) -> PodmanAPI:
    """Return this process's client for a session, so that its connections are used again."""
    return PodmanAPI(session)
