"""What an environment must release. It stands apart, so that it can be released after the environment is dropped."""

import asyncio
import shutil
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path

from llenvs_ray.api.blocking import wait
from llenvs_ray.api.state import HarborHidden
from llenvs_ray.core.states import SavedState
from llenvs_ray.env.episode import Episode
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.runtimes.base import Runtime


class KeptSnapshot:
    """A state's snapshot in this node's scratch folder. It outlives its container, and goes when this is dropped."""

    def __init__(self, hidden: HarborHidden, state: SavedState, source: SnapshotStore, scratch: Path) -> None:
        self.hidden, self.state = hidden, state
        self.store = SnapshotStore(Path(tempfile.mkdtemp(prefix="kept-", dir=scratch)))
        weakref.finalize(self, shutil.rmtree, self.store.blobs.folder, ignore_errors=True)
        if state.checkpoint.snapshot_id:
            self.store.link(state.checkpoint.snapshot_id, source)


class EnvironmentResources:
    def __init__(self, runtime: Runtime | None = None, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Inside a worker, the environment borrows the worker's runtime and event loop."""
        self.runtime, self.loop = runtime, loop
        self.exit_stack = ExitStack()
        self.episode: Episode | None = None
        self.kept: KeptSnapshot | None = None
        self.is_abandoned = False
        """Set when a worker stops waiting for a `restore_fn`, whose thread may still go on to start a container."""

    def end_episode(self) -> None:
        episode, self.episode = self.episode, None
        if episode:
            wait(episode.sandbox.close(), self.loop)

    def close(self) -> None:
        with self.exit_stack:
            self.runtime = self.kept = None
            self.end_episode()
