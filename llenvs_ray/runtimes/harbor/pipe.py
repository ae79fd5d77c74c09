"""A process's streams over one-shot execs, so that the held channel works here too. `relay.sh` is the other half."""

import asyncio
import base64
import re
import secrets
import shlex
import tempfile
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.core.files import script_text

_MAX_INLINE_BYTES = 48_000
_EXEC_TIMEOUT = 120
_STREAM = re.compile(r"^llenvs-ray-([12]) (\S*)", re.MULTILINE)


class PolledPipe:
    """Polls the process's output with one exec after another."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._folder = f"/dev/.llenvs-{secrets.token_hex(4)}"
        self._chunks: deque[tuple[int, bytes]] = deque()
        self.polling: asyncio.Task[str] | None = None
        """The current poll. It is never cancelled, because a cancelled exec leaves its client program running."""

    async def start(self, argv: Sequence[str]) -> Self:
        await self._call("start", *argv)
        return self

    async def read(self) -> tuple[int, bytes]:
        while not self._chunks:
            self.polling = asyncio.create_task(self._poll())
            if not (found := _STREAM.findall(await asyncio.shield(self.polling))):
                raise EOFError
            self._chunks.extend((int(stream), base64.b64decode(data)) for stream, data in found if data)
        return self._chunks.popleft()

    async def write(self, data: bytes) -> None:
        try:
            if len(data) <= _MAX_INLINE_BYTES:
                await self._call("write", base64.b64encode(data).decode())
                return
            # The upload cannot go to the pipe's folder, because Docker cannot copy to a tmpfs.
            target = f"/.llenvs-{secrets.token_hex(4)}"
            with tempfile.NamedTemporaryFile(prefix="llenvs-ray.") as file:
                file.write(data)
                file.flush()
                await self._environment.upload_file(file.name, target)
            await self._call("write", "", target)
        except Exception as error:  # Each environment has errors of its own.
            raise ConnectionError(error) from error

    def close(self) -> None:
        pass

    async def _poll(self) -> str:
        try:
            return await self._call("read")
        except RuntimeCallError:
            return ""

    async def _call(self, *arguments: str) -> str:
        command = shlex.join(["set", "--", self._folder, *arguments]) + "\n" + script_text(__package__, "relay.sh")
        try:
            result = await self._environment.exec(command, cwd="/", timeout_sec=_EXEC_TIMEOUT, user="root")
        except Exception as error:
            raise RuntimeCallError(f"An exec in Harbor's environment failed: {error}") from error
        if result.return_code:
            output = (result.stderr or result.stdout or "").strip()[-300:]
            raise RuntimeCallError(f"An exec in Harbor's environment ended with status {result.return_code}: {output}")
        return result.stdout or ""
