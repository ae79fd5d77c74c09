"""Runs the chaos test with 100 kills. It fails if a rollout is missing or duplicated, or if anything is left behind."""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from support.chaos import run_chaos

from benchmarks.common import Result


def measure(folder: Path) -> Iterator[Result]:
    began = time.perf_counter()
    kills, rows = run_chaos(folder, kills=100, seed=1)
    attempts, errors = Counter(row["attempts"] for row in rows), Counter(row["error"] for row in rows if row["error"])
    detail = f"{len(rows)} rollouts in {time.perf_counter() - began:.0f} s; kills {dict(kills)}; "
    detail += f"rows by attempts {dict(attempts)}; error rows before --retry-errors {dict(errors)}"
    detail += f"; unfaithful {sum(row['restore_faithful'] is False for row in rows)}"
    yield Result("Kills that a job outlived", detail, kills.total(), 100, unit="")
