"""Checks that steps stay fast in a long episode, and that an actor's memory does not grow with command output."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.common import Result, write_task
from llenvs_ray import Action, HarborAdapter

MODES = ("independent_exec", "tmux_session")
ACTION = Action(text="echo hi")
ROUNDS, SAMPLES = 5, 20
FLOOD_SECONDS = 60


def measure(folder: Path) -> Iterator[Result]:
    task = write_task(folder / "task")
    for mode in MODES:
        yield growth(task, mode)
    for mode in MODES:
        yield flood(task, folder, mode)


def growth(task: Path, mode: str) -> Result:
    """Time steps 1,000 to 1,100 of one episode, alternating with steps 0 to 20 of fresh episodes."""
    settings = {"dataset_path": task, "text_exec_mode": mode, "max_steps": 2000}

    def step(env) -> float:
        began = time.perf_counter()
        env.step(env.state, ACTION)
        return time.perf_counter() - began

    early, late = [], []
    with (
        HarborAdapter().get_environment(**settings) as fresh_env,
        HarborAdapter().get_environment(**settings) as long_env,
    ):
        long_env.reset()
        for _ in range(1000):
            step(long_env)
        for _ in range(ROUNDS):
            fresh_env.reset()
            for _ in range(SAMPLES):
                early.append(step(fresh_env))
                late.append(step(long_env))
    detail = f"near step 10 {median(early) * 1e3:.1f} ms, past step 1,000 {median(late) * 1e3:.1f} ms (medians)"
    return Result(f"Step 1,000 in {mode}", detail, median(late) / median(early), 1.5, higher_is_better=False)


def flood(task: Path, folder: Path, mode: str) -> Result:
    """Compare an actor's peak memory under a command that prints without end with its peak under a quiet command."""
    quiet, loud = (actor_peak_mb(task, folder, mode, command) for command in ("sleep 2", "yes"))
    detail = f"the actor's peak is {loud:.0f} MB after `yes` for {FLOOD_SECONDS} s, and {quiet:.0f} MB in a quiet job"
    return Result(f"Memory added by a flood in {mode}", detail, loud - quiet, 50, higher_is_better=False, unit=" MB")


def actor_peak_mb(task: Path, folder: Path, mode: str, command: str) -> float:
    """Run a job that plays `command`, and return the peak resident memory of its Ray actor."""
    params = {"dataset_path": str(task), "text_exec_mode": mode, "exec_timeout": FLOOD_SECONDS}
    policy = {"type": "scripted", "commands": [command, "sleep 1"]}
    job = {"output": f"{mode}-{command}", "environment": {"params": params}, "policy": policy}
    (folder / "job.yaml").write_text(json.dumps(job))
    cli, peak_kb = Path(sys.executable).with_name("llenvs-ray"), 0
    with subprocess.Popen([cli, "run", folder / "job.yaml"], stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            for process in Path("/proc").glob("[0-9]*"):
                with suppress(OSError, IndexError):
                    is_actor = (process / "cmdline").read_bytes().startswith(b"ray::Worker")
                    if is_actor and f"llenvs-ray-{driver.pid}-" in str((process / "fd/1").readlink()):
                        peak_kb = int((process / "status").read_text().split("VmHWM:")[1].split()[0])
            time.sleep(0.3)
    assert driver.returncode == 0 and peak_kb
    return peak_kb / 1024
