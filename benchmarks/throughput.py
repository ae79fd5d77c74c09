"""Compares short graded rollouts from one snapshot with containers that Podman only starts and removes."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.dataset

from benchmarks.common import Result, plain_start, removing, run_job, seconds, write_task
from benchmarks.workload import CONTAINERS, ROLLOUT

ROLLOUTS = 300


def measure(folder: Path) -> Iterator[Result]:
    job = {
        "output": "out",
        "environment": {"params": {"dataset_path": str(write_task(folder / "task"))}},
        "policy": {"type": "scripted", "commands": ["date +%N >/state"]},
        "branch": {"states": [1], "rollouts_per_state": ROLLOUTS, "policy": {"type": "scripted", "commands": ROLLOUT}},
        "cluster": {"max_containers": CONTAINERS},
    }
    engine_rate = ROLLOUTS / seconds(run_job, job, folder)
    rows = pyarrow.dataset.dataset(folder / "out/rollouts").to_table().to_pylist()
    branches = [(row["restore_method"], row["reward"]) for row in rows if row["kind"] == "branch"]
    assert branches == [("snapshot_fs", 1)] * ROLLOUTS
    podman_rate = ROLLOUTS / seconds(baseline)
    yield Result(
        "Rollouts against podman run and rm",
        f"{engine_rate:.1f} and {podman_rate:.1f} a second",
        engine_rate / podman_rate,
        4,
    )


def baseline() -> None:
    def start_and_remove(_: int) -> None:
        with removing(plain_start()):
            pass

    with ThreadPoolExecutor(CONTAINERS) as pool:
        list(pool.map(start_and_remove, range(ROLLOUTS)))
