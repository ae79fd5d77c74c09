"""Compares gVisor with Podman at restoring a small state that has a running process, and at running commands."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import Result, open_episode, write_task
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.states import SavedState
from llenvs_ray.env.episode import Episode
from llenvs_ray.env.policy import Decision
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import open_runtime

ROUNDS = 12
COMMANDS = {
    "a trivial step": "echo hi",
    "computing": "python3 -c 'sum(range(10**7))'",
    "starting 20 programs": "for n in $(seq 20); do /bin/true; done",
    "listing /usr": "find /usr | wc -l",
}


def measure(folder: Path) -> Iterator[Result]:
    with open_runtime() as podman, open_runtime(EnvParams(environment_type="gvisor")) as gvisor:
        if podman.why_no_memory:
            print(f"Restore under gVisor: not measured, because {podman.why_no_memory}")
        else:
            yield asyncio.run(compare({"podman": podman, "gvisor": gvisor}, folder))


async def compare(runtimes: dict[str, Runtime], folder: Path) -> Result:
    task, store = write_task(folder / "task"), SnapshotStore(folder / "store")
    store.blobs.folder.mkdir()
    saved, times = {}, defaultdict(list)
    for kind, runtime in runtimes.items():
        live = await open_episode(runtime, task, environment_type=kind)
        await live.step(Decision("echo x >/file; sleep 1000 & sleep .2"))
        saved[kind] = live.sandbox.prepared, await live.checkpoint(store, "snapshot_exact")
        await live.sandbox.close()
    for _ in range(ROUNDS):
        for kind, (prepared, checkpoint) in saved.items():
            began = time.perf_counter()
            copy = await Episode.restore(prepared, SavedState.after_turns(prepared.task.key, (), checkpoint), store)
            times["restore", kind].append(time.perf_counter() - began)
            assert (copy.restored.method, (await copy.step(Decision("pgrep sleep"))).exit_code) == ("snapshot_exact", 0)
            for name, command in COMMANDS.items():
                times[name, kind].append((await copy.step(Decision(command))).seconds)
            await copy.sandbox.close()
    pairs = {
        name: [median(times[name, kind]) * 1e3 for kind in ("gvisor", "podman")] for name in ("restore", *COMMANDS)
    }
    detail = "; ".join(
        f"{name} {gvisor_ms:.0f} against {podman_ms:.0f} ms" for name, (gvisor_ms, podman_ms) in pairs.items()
    )
    return Result(
        "Restore under gVisor", detail, pairs["restore"][0] / pairs["restore"][1], 1.5, higher_is_better=False
    )
