"""Async calls to a session's keeper."""

import asyncio
import json
from contextlib import closing, suppress
from typing import Any

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import MachineError, RuntimeCallError
from llenvs_ray.runtimes.deadlines import LONG_SECONDS, STALL_SECONDS
from llenvs_ray.runtimes.sessions import SOCKETS

_MOST_MISSED_PINGS = 2


async def ask_keeper(session: str, method: str, **arguments: object) -> Any:
    """The keeper's own calls have deadlines, so a request is waited for as long as the keeper shows that it runs."""
    if isinstance(blobs := arguments.get("blobs"), BlobStore):
        arguments["blobs"] = {"folder": str(blobs.folder), "quota": blobs.quota}
    try:
        reader, writer = await asyncio.open_unix_connection(SOCKETS / session / "keeper.sock")
    except OSError as error:
        raise MachineError(f"The engine's keeper process is gone ({error.strerror}). Run the job again.") from None
    try:
        writer.write(json.dumps([method, arguments]).encode() + b"\n")
        reply = json.loads(await _answer(session, reader) or '{"error": "the keeper process gave no answer"}')
    except ConnectionError as error:
        reply = {"error": f"the keeper process gave no answer: {error}"}
    finally:
        writer.close()
    if "error" in reply:
        raise (MachineError if reply.get("stops") else RuntimeCallError)(reply["error"])
    return reply["result"]


async def _answer(session: str, reader: asyncio.StreamReader) -> bytes:
    missed, parts = 0, []
    for _ in range(int(2 * LONG_SECONDS // STALL_SECONDS) + 1):
        with suppress(TimeoutError):
            async with asyncio.timeout(STALL_SECONDS):
                while part := await reader.read(2**20):
                    parts.append(part)
                return b"".join(parts)
        missed = 0 if await _is_running(session) else missed + 1
        if missed == _MOST_MISSED_PINGS:
            break
    raise MachineError("The engine's keeper process does not answer. Run the job again.")


async def _is_running(session: str) -> bool:
    with suppress(OSError):
        async with asyncio.timeout(STALL_SECONDS / 3):
            reader, writer = await asyncio.open_unix_connection(SOCKETS / session / "keeper.sock")
            with closing(writer):
                writer.write(b"\n")
                return bool(await reader.read())
    return False
