"""Compares the time from a snapshot to the end of a copy's first command with one `podman exec`, in turns."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import Result, open_episode, plain, plain_start, removing, seconds, write_task
from llenvs_ray.core.states import RestoreMethod, SavedState
from llenvs_ray.env.episode import Episode
from llenvs_ray.env.policy import Decision
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import open_runtime

ROUNDS = 40
FILES = "mkdir /app && echo kept >/app/notes"
SERVER = "python3 -m http.server 8000 &>/dev/null & until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep .05; done"
CASES: dict[RestoreMethod, tuple[str, str, str, float]] = {
    "snapshot_fs": ("A files-only copy against podman exec", FILES, "test -s /app/notes", 0.2),
    "snapshot_exact": ("An exact copy against podman exec", SERVER, ": </dev/tcp/127.0.0.1/8000", 1.2),
}
"""For each method: the result's name, the command that makes the state, the copy's first command, and the target."""


def measure(folder: Path) -> Iterator[Result]:
    write_task(folder / "task")
    (folder / "store").mkdir()
    with open_runtime() as runtime, removing(plain_start()) as container:
        for method in CASES:
            yield asyncio.run(compare(runtime, folder, container, method))


async def compare(runtime: Runtime, folder: Path, container: str, method: RestoreMethod) -> Result:
    name, preparation, first_command, target = CASES[method]
    live, store = await open_episode(runtime, folder / "task"), SnapshotStore(folder / "store")
    await live.step(Decision(preparation))
    prepared = live.sandbox.prepared
    state = SavedState.after_turns(prepared.task.key, (), await live.checkpoint(store, method))
    await live.sandbox.close()
    copies, execs = [], []
    for _ in range(ROUNDS):
        execs.append(seconds(plain, "exec", container, "true"))
        began = time.perf_counter()
        episode = await Episode.restore(prepared, state, store)
        turn = await episode.step(Decision(first_command))
        copies.append(time.perf_counter() - began)
        await episode.sandbox.close()
        assert (episode.restored.method, turn.exit_code) == (method, 0)
    detail = f"{median(copies) * 1e3:.1f} and {median(execs) * 1e3:.0f} ms (medians of {ROUNDS})"
    return Result(name, detail, median(copies) / median(execs), target, higher_is_better=False)
