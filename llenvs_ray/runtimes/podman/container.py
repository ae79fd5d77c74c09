"""One Podman container's life, from creation to removal."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

from llenvs_ray.core.blobs import Blobs
from llenvs_ray.core.errors import RuntimeCallError, SnapshotError
from llenvs_ray.runtimes.base import Capture, Pipe
from llenvs_ray.runtimes.podman.client import Client, NotFoundError
from llenvs_ray.runtimes.podman.command import ENV, which

# `keep` stops Podman from deleting a dump that other copies share, and keeps the log of a failure.
_CRIU_OPTIONS = {"tcpEstablished": True, "fileLocks": True, "keep": True}
_CRIU_ERROR = re.compile(r"Error \(.*?\): (?!rlimit: Can't setup)(.*)")  # CRIU logs that one, and carries on.
_KILLED = 137


class PodmanContainer:
    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self._client = client
        self._path = f"/containers/{name}"
        self._id = ""
        self._root: Path | None = None

    async def create(self, request: dict[str, Any], root: Path | None) -> None:
        self._id = (await self._client.podman("post", "/containers/create", {"name": self.name, **request}))["Id"]
        self._root = root

    async def start(self) -> None:
        await self._client.podman("post", f"{self._path}/start")

    async def restore(self, memory: str, blobs: Blobs) -> None:
        details = await self._inspect()
        await self._client.keeper("place_checkpoint", memory=memory, blobs=str(blobs.folder), **self._bundle(details))
        await self._criu("restore", Path(details["StaticDir"], "restore.log"))

    async def attach(self, argv: Sequence[str]) -> Pipe:
        streams = {"AttachStdin": True, "AttachStdout": True, "AttachStderr": True}
        request = {"Cmd": list(argv), "User": "0:0", "WorkingDir": "/", **streams}
        return await self._client.start_exec((await self._client.podman("post", f"{self._path}/exec", request))["Id"])

    async def capture(self, blobs: Blobs, *, memory: bool, idle: bool) -> Capture:
        where = {"name": self.name, "blobs": str(blobs.folder)}
        try:
            if idle and not memory:
                return Capture(tuple(await self._client.keeper("capture", pid=None, **where)))
            details = await self._inspect()
            # Files and memory must come from one instant. Without root there is no freezer, and no memory to match.
            async with self._frozen() if os.geteuid() == 0 and which("runc") else nullcontext():
                if memory:
                    await self._criu("checkpoint", Path(details["StaticDir"], "dump.log"), leaveRunning=True)
                layers = await self._client.keeper("capture", pid=details["State"]["Pid"], **where)
            dump = await self._client.keeper("store_checkpoint", **where, **self._bundle(details)) if memory else None
        except RuntimeCallError as error:
            raise SnapshotError(str(error)) from error
        return Capture(tuple(layers), dump)

    async def fate(self) -> Literal["running", "exited", "lost"]:
        try:
            state = (await self._inspect())["State"]
        except NotFoundError:
            return "lost"
        if state["Status"] == "running":
            return "running"
        # Nothing inside a container can send its first process SIGKILL, except by using up the memory.
        from_within = state["OOMKilled"] or state["ExitCode"] != _KILLED
        return "exited" if state["Status"] in ("exited", "stopped") and from_within else "lost"

    async def remove(self) -> None:
        # What Podman fails to remove now is removed with the session.
        with suppress(RuntimeCallError):
            await self._client.podman("delete", self._path, force=True, ignore=True, timeout=0)
        await self._client.keeper("release", name=self.name)

    async def _inspect(self) -> Any:
        return await self._client.podman("get", f"{self._path}/json")

    def _bundle(self, details: Any) -> dict[str, object]:
        assert self._root is not None
        folders = (self._root.parent, details["StaticDir"], Path(details["ConmonPidFile"]).parent)
        return {"bundle": details["StaticDir"], "identity": [*map(str, folders), self._id]}

    async def _criu(self, action: str, log: Path, **options: bool) -> None:
        try:
            await self._client.podman("post", f"{self._path}/{action}", None, **_CRIU_OPTIONS, **options)
        except RuntimeCallError as error:
            causes = _CRIU_ERROR.findall(log.read_text(errors="replace")) if log.exists() else []
            raise RuntimeCallError(f"CRIU {action} failed: {'; '.join(causes[:2]) or error}") from error

    @asynccontextmanager
    async def _frozen(self) -> AsyncIterator[None]:
        """Podman refuses to dump a container that it paused itself, so runc is asked directly."""
        await self._runc("pause")
        try:
            yield
        finally:
            await self._runc("resume")

    async def _runc(self, action: str) -> None:
        process = await asyncio.create_subprocess_exec(
            "runc", action, self._id, env=ENV, stderr=asyncio.subprocess.PIPE
        )
        _, message = await process.communicate()
        if process.returncode:
            raise RuntimeCallError(f"runc {action} failed: {message.decode(errors='replace').strip()}")
