"""Measures what snapshots cost: a job's time as its trajectory grows, the bytes stored, and a save with no change."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import Result, open_episode, plain, plain_start, removing, run_job, seconds, write_task
from benchmarks.workload import TRAJECTORY
from llenvs_ray.env.policy import Decision
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import open_runtime

ROUNDS = 30


def measure(folder: Path) -> Iterator[Result]:
    task = write_task(folder / "task")
    with open_runtime() as runtime:
        yield from asyncio.run(light_steps(runtime, task, SnapshotStore(folder / "store")))
    short, long = (seconds(branch_all, task, folder, steps) for steps in (20, 40))
    detail = f"20 steps {short:.1f} s, 40 steps {long:.1f} s"
    yield Result("Doubling a trajectory", detail, long / short, 2.3, higher_is_better=False)


def branch_all(task: Path, folder: Path, steps: int) -> None:
    """Run a job that branches from every state of one trajectory with this many steps."""
    job = {
        "output": f"out-{steps}",
        "environment": {"params": {"dataset_path": str(task), "max_steps": 50}},
        "policy": {"type": "scripted", "commands": [f"seq 300000 | sort | cksum >/tmp/{n}" for n in range(steps)]},
        "branch": {"rollouts_per_state": 4, "policy": {"type": "scripted", "commands": ["ls /tmp"]}},
        "cluster": {"max_containers": 4},
    }
    run_job(job, folder)


async def light_steps(runtime: Runtime, task: Path, store: SnapshotStore) -> list[Result]:
    """Measure the bytes stored for small changes on top of 100 MB, and the time to save after a read-only step."""
    store.blobs.folder.mkdir()
    live = await open_episode(runtime, task)
    for command in [*TRAJECTORY[:2], *(f"echo {n} >>/app/notes; touch /app/data/new{n}" for n in range(20))]:
        await live.step(Decision(command))
        checkpoint = await live.checkpoint(store, "snapshot_fs")
    stored = sum(path.stat().st_size for path in store.blobs.folder.iterdir()) / 1e6
    saves, execs = [], []
    with removing(plain_start()) as container:
        for _ in range(ROUNDS):
            execs.append(seconds(plain, "exec", container, "true"))
            await live.step(Decision("cat /app/notes"))
            began = time.perf_counter()
            assert (await live.checkpoint(store, "snapshot_fs")).snapshot_id == checkpoint.snapshot_id
            saves.append(time.perf_counter() - began)
    await live.sandbox.close()
    detail = f"its save {median(saves) * 1e3:.1f} ms, podman exec {median(execs) * 1e3:.0f} ms (medians)"
    return [
        Result(
            "Stored for 100 MB and 20 light steps", "in 5,000 files", stored, 120, higher_is_better=False, unit=" MB"
        ),
        Result("A step that changed nothing", detail, median(saves) / median(execs), 0.2, higher_is_better=False),
    ]
