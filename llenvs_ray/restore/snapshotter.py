"""Takes snapshots of one sandbox, which goes on running as it was."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llenvs_ray.core.errors import SnapshotError
from llenvs_ray.restore.fingerprint import digest_from_inside
from llenvs_ray.restore.machine import this_machine
from llenvs_ray.restore.probe import Probe
from llenvs_ray.restore.store import Snapshot, SnapshotStore
from llenvs_ray.runtimes.base import FilesDigest
from llenvs_ray.sandbox.sandbox import Sandbox


class Snapshotter:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self.seconds = {"files": 0.05, "dump": 0.5, "walk": 1.0}
        """How long each kind of work took the last time. Until it has been done, this is a guess."""
        self._last: tuple[SnapshotStore, Snapshot, str] | None = None
        self._last_idle_dump: tuple[str, bytes | None] | None = None
        """The files' stamp and the shell's state at the last dump, if that dump held no process of the policy's."""

    async def take(self, store: SnapshotStore, probed: Probe, *, memory: bool) -> tuple[str, FilesDigest | None]:
        """Store a snapshot and return its id, which is the last one if nothing changed. Raises `SnapshotError`."""
        sandbox, shell_state, has_only_files = self._sandbox, None, not probed.beyond_files
        try:
            shell_state = await sandbox.shell.state()
        except SnapshotError:
            if not memory:
                raise
            has_only_files = False
        files = await self._digest_if_cheaper() if memory and has_only_files else None
        if files and (files.stamp, shell_state) == self._last_idle_dump and self._last and self._last[0] is store:
            return self._last[2], files
        sandbox.stores.add(store.blobs)  # Even a capture that fails can leave a layer that later ones build on.
        with self._timed("dump" if memory else "files"):
            capture = await sandbox.container.capture(store.blobs, memory=memory, idle=probed.idle)
            for name in capture.blobs if len(sandbox.stores) > 1 else ():
                await asyncio.to_thread(store.blobs.adopt, name, sandbox.stores)
            machine = this_machine(sandbox.prepared.params.environment_type) if memory else None
            snapshot = Snapshot(sandbox.prepared.image.id, capture, None if memory else shell_state, machine)
            if not self._last or self._last[:2] != (store, snapshot):
                self._last = store, snapshot, await asyncio.to_thread(store.put, snapshot)
        files = capture.digest_files or files
        self._last_idle_dump = (files.stamp, shell_state) if files and memory and has_only_files else None
        return self._last[2], files

    async def _digest_if_cheaper(self) -> FilesDigest | None:
        """Digest the files, if that takes less time than the dump that it may show to be needless."""
        if outside := await self._sandbox.container.digest_files(idle=True):
            return outside
        if self.seconds["walk"] >= self.seconds["dump"]:
            return None
        with self._timed("walk"):
            return await digest_from_inside(self._sandbox)

    @contextmanager
    def _timed(self, work: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[work] = time.monotonic() - began
