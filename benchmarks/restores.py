"""Compares restoring a state with 200 MB of changes to restoring an empty one. Each time includes a first command."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import Result, open_episode, write_task
from llenvs_ray.core.states import RestoreMethod, SavedState
from llenvs_ray.env.episode import Episode
from llenvs_ray.env.policy import Decision
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import open_runtime

FILL = "mkdir /data && head -c 200000000 /dev/urandom | split -b 20000 -a 4 - /data/f"
ROUNDS = 16


def measure(folder: Path) -> Iterator[Result]:
    write_task(folder / "task")
    (folder / "store").mkdir()
    for method in ("snapshot_fs", "snapshot_exact"):
        with open_runtime() as runtime:
            if method == "snapshot_exact" and runtime.why_no_memory:
                print(f"Restore by {method}: not measured, because {runtime.why_no_memory}")
            else:
                yield asyncio.run(compare(runtime, folder, method))


async def compare(runtime: Runtime, folder: Path, method: RestoreMethod) -> Result:
    live, store = await open_episode(runtime, folder / "task"), SnapshotStore(folder / "store")
    prepared, states, saves = live.sandbox.prepared, [], []
    for command in ("true", FILL):
        await live.step(Decision(command))
        began = time.perf_counter()
        states.append(SavedState.after_turns(prepared.task.key, (), await live.checkpoint(store, method)))
        saves.append(time.perf_counter() - began)
    await live.sandbox.close()

    empty: list[float] = []
    full: list[float] = []
    for _ in range(ROUNDS):
        for state, times, status in ((states[0], empty, 1), (states[1], full, 0)):
            began = time.perf_counter()
            episode = await Episode.restore(prepared, state, store)
            turn = await episode.step(Decision("test -s /data/faaaa"))
            times.append(time.perf_counter() - began)
            await episode.sandbox.close()
            assert (episode.restored.method, turn.exit_code) == (method, status)
    detail = (
        f"200 MB {median(full) * 1e3:.0f} ms, empty {median(empty) * 1e3:.0f} ms (medians of {ROUNDS}); "
        f"the first 200 MB restore took {full[0] * 1e3:.0f} ms, and its save {saves[1]:.1f} s"
    )
    return Result(f"Restore by {method}", detail, median(full) / median(empty), 1.5, higher_is_better=False)
