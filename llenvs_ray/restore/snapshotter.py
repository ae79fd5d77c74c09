"""Taking snapshots of one sandbox, which goes on running as it was."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.restore.fingerprint import walk
from llenvs_ray.restore.machine import this_machine
from llenvs_ray.restore.probe import Probe
from llenvs_ray.restore.store import Snapshot, SnapshotStore
from llenvs_ray.runtimes.base import FilesDigest
from llenvs_ray.sandbox.sandbox import Sandbox


class Snapshotter:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self.seconds = {"files": 0.05, "dump": 0.5, "walk": 1.0}
        """What each took the last time, and until then a guess."""
        self._last: tuple[SnapshotStore, Snapshot, str] | None = None
        self._last_still: tuple[str, bytes | None] | None = None
        """The stamp and the shell of the last dump, if it had nothing else in it."""

    async def take(self, store: SnapshotStore, found: Probe, *, memory: bool) -> tuple[str, FilesDigest | None]:
        """Return the id of a durable snapshot, which is the last one if nothing changed. Raises `SnapshotError`."""
        sandbox, shell_state, is_still = self._sandbox, None, not found.beyond_files
        try:
            shell_state = await sandbox.shell.state()
        except SnapshotError:
            if not memory:
                raise
            is_still = False
        files = await self._digest_if_cheaper() if memory and is_still else None
        if files and (files.stamp, shell_state) == self._last_still and self._last and self._last[0] is store:
            return self._last[2], files
        with self._timed("dump" if memory else "files"):
            capture = await sandbox.container.capture(store.blobs, memory=memory, idle=found.idle)
            sandbox.stores.add(store.blobs)
            for name in capture.blobs if len(sandbox.stores) > 1 else ():
                await asyncio.to_thread(store.blobs.adopt, name, sandbox.stores)
            machine = this_machine(sandbox.prepared.params.environment_type) if memory else None
            snapshot = Snapshot(sandbox.prepared.image.id, capture, None if memory else shell_state, machine)
            if not self._last or self._last[:2] != (store, snapshot):
                self._last = store, snapshot, await asyncio.to_thread(store.put, snapshot)
        files = capture.digest_files or files
        self._last_still = (files.stamp, shell_state) if files and memory and is_still else None
        return self._last[2], files

    async def _digest_if_cheaper(self) -> FilesDigest | None:
        if outside := await self._sandbox.container.digest_files(idle=True):
            return outside
        if self.seconds["walk"] >= self.seconds["dump"]:
            return None
        with self._timed("walk"):
            return await walk(self._sandbox)

    @contextmanager
    def _timed(self, work: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[work] = time.monotonic() - began
