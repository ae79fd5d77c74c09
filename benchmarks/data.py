"""Measures what adaptive sampling saves, and how exports and reports scale. The rollouts are synthetic."""

import os
import random
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from support.paths import CLI
from support.simulation import SimulatedJob, adaptive_sampling, coin, make_job
from support.synthetic_dataset import synthetic_dataset

from benchmarks.common import Result
from llenvs_ray.core.records import ModelCall, Turn

STEPS, PER_STATE, TRAJECTORIES = 10, 10, 1000


def measure_sampling(folder: Path) -> Iterator[Result]:
    rollouts, coverage, widest = adaptive_sampling(states=5000, seed=0)
    detail = f"{rollouts:.1f} for a state, and the widest interval is {widest:.4f}"
    yield Result("Adaptive sampling's rollouts, against 256", detail, rollouts / 256, 0.6, False)
    yield Result("Its intervals that hold the truth", "of 5,000 states", 100 * coverage, 95, unit="%")
    for name, branch in {"drops": {}, "bisection": {"search": "bisect"}, "pairs": {"actions": {"sampled": 3}}}.items():
        simulation = SimulatedJob(
            make_job(1000, **branch), length=20, reward=lambda spec: coin(spec, 0.5 * bool(spec.state))
        )
        simulation.run()
        rows = [row for table in ("advantages", "q_values", "bisections") for row in simulation.table(table)]
        significant = [
            r for r in rows if r.get("significant_drop") or r.get("better_than") or r.get("result") == "confirmed"
        ]
        percent = len({row["rollout_id"] for row in significant}) / 10
        yield Result(f"Findings at a constant value, with {name}", "of 1,000 trajectories", percent, 5, False, "%")


def measure_sizes(folder: Path) -> Iterator[Result]:
    # A child process's peak memory starts at its parent's size. So a separate process writes the dataset, which keeps
    # this one small.
    if not (child := os.fork()):
        fill(folder)
        os._exit(0)
    os.waitpid(child, 0)
    for export_format in ("sft", "tokens", "trl-stepwise", "atif"):
        seconds, peak = run(
            "export", folder / "out", "--format", export_format, "--output", folder / export_format, "--min-reward=0"
        )
        yield Result(f"Exporting a million steps as {export_format}", f"in {seconds:.0f} s", peak, 1000, False, " MB")
    seconds, peak = run("report", folder / "out")
    size = (folder / "out/report.html").stat().st_size / 1e6
    yield Result("The report of 101,000 rollouts", f"in {seconds:.0f} s and {peak:.0f} MB", size, 20, False, " MB")


def run(*arguments: object) -> tuple[float, float]:
    """Run `llenvs-ray` with the arguments, and return its seconds and its peak memory in MB."""
    began, process = time.perf_counter(), subprocess.Popen([CLI, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def fill(folder: Path) -> None:
    """Write a synthetic dataset in which each step has 1,000 characters of output and 100 token ids."""
    rng = random.Random(0)

    def turn(step: int) -> Turn:
        ids = tuple(range(first := rng.randrange(100_000), first + 100))
        tokens = {"prompt_token_ids": ids[:80], "completion_token_ids": ids[80:], "logprobs": (-0.5,) * 20}
        return Turn(
            f"cat /{first}", rng.randbytes(500).hex(), 0, calls=(ModelCall(prompt_reused=100 * step, **tokens),)
        )

    with synthetic_dataset(folder, tasks=50, rollouts_per_state=PER_STATE) as author:
        for number in range(TRAJECTORIES):
            for state in author.trajectory(f"r{number}", [turn(step) for step in range(STEPS)], task=number):
                for index in range(PER_STATE):
                    branch_turns = [turn(state.step + step) for step in range(STEPS)]
                    author.branch(state, index, branch_turns, float(state.step <= number % STEPS))
