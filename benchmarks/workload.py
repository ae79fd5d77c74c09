"""The main benchmark: a trajectory of 12 steps, and 8 short rollouts from each of its 13 states, 4 at a time."""

import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.dataset

from benchmarks.common import Result, plain, plain_start, removing, run_job, seconds, write_task

TRAJECTORY = [
    "mkdir -p /app/data && echo start >/app/notes",
    "head -c 100000000 /dev/urandom | split -b 20000 -a 4 - /app/data/f",
    "ls /app/data | wc -l",
    "echo counted >>/app/notes",
    "head -c 400M /dev/zero | sha256sum",
    "cat /app/notes",
    "sed -i s/start/begun/ /app/notes",
    "grep -c . /app/notes",
    "cp /app/notes /app/notes.bak",
    "ls -l /app",
    "echo done >>/app/notes",
    "tail -n 1 /app/notes",
]
ROLLOUT = ["ls /", "echo branch >/tmp/branch"]
ROLLOUTS_PER_STATE = 8
CONTAINERS = 4
STARTS = [step for step in range(len(TRAJECTORY) + 1) for _ in range(ROLLOUTS_PER_STATE)]


def measure(folder: Path) -> Iterator[Result]:
    task = write_task(folder / "task")
    engine_seconds = time_engine(task, folder)
    baselines = {"replay": seconds(baseline, task, None)}
    if os.geteuid() == 0:
        baselines["checkpoint"] = seconds(baseline, task, folder)
    detail = f"engine {engine_seconds:.1f} s; " + ", ".join(
        f"baseline by {how} {took:.1f} s" for how, took in baselines.items()
    )
    yield Result("The main job against plain Podman", detail, min(baselines.values()) / engine_seconds, 20)


def time_engine(task: Path, folder: Path) -> float:
    took = seconds(engine, task, folder)
    rows = pyarrow.dataset.dataset(folder / "out/rollouts").to_table()
    assert rows["reward"].to_pylist() == [1.0] * (len(STARTS) + 1)
    assert set(rows["restore_method"].to_pylist()) == {None, "snapshot_fs"}
    return took


def engine(task: Path, folder: Path) -> None:
    job = {
        "output": "out",
        "environment": {"params": {"dataset_path": str(task), "text_exec_mode": "independent_exec"}},
        "policy": {"type": "scripted", "commands": TRAJECTORY},
        "branch": {"rollouts_per_state": ROLLOUTS_PER_STATE, "policy": {"type": "scripted", "commands": ROLLOUT}},
        "cluster": {"max_containers": CONTAINERS},
    }
    run_job(job, folder)


def baseline(task: Path, archives: Path | None) -> None:
    """Do the same work with plain Podman: one container per rollout, and one exec per command.

    States are restored by replay or, with `archives`, from full checkpoints that are kept in that folder.
    """

    def execute(container: str, commands: list[str]) -> None:
        for command in commands:
            plain("exec", container, "bash", "-c", command)

    def verify(container: str) -> None:
        plain("cp", str(task / "tests"), f"{container}:/tests")
        script = "mkdir -p /logs/verifier && bash /tests/test.sh && cat /logs/verifier/reward.txt"
        assert plain("exec", container, "bash", "-c", script) == "1"

    def branch(step: int) -> None:
        if archives:
            started = plain("container", "restore", f"--import={archives}/{step}.tar", f"--name=b{uuid.uuid4().hex}")
        with removing(started if archives else plain_start()) as container:
            execute(container, ROLLOUT if archives else TRAJECTORY[:step] + ROLLOUT)
            verify(container)

    with removing(plain_start()) as container:
        for step in range(len(TRAJECTORY) + 1):
            if archives:
                export = f"--export={archives}/{step}.tar"
                plain("container", "checkpoint", "--leave-running", "--compress=none", export, container)
            execute(container, TRAJECTORY[step : step + 1])
        verify(container)
    with ThreadPoolExecutor(CONTAINERS) as pool:
        list(pool.map(branch, STARTS))
