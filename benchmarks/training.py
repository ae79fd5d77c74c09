"""Trains the TRL example from the task's start alone, and with half of its groups from saved states.

It needs the trainers that `make test-all` installs. The pass rate is always that of rollouts from the task's start.
"""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import duckdb
from support.paths import ROOT
from support.service import Service

from benchmarks.common import Result

EXAMPLE, SEEDS, MODEL_CALLS, N_SPANS = ROOT / "examples/trl", range(3), 4800, 5
_BY_STEP = """select sum(n_steps), sum(reward) filter (kind = 'collect'), count_if(kind = 'collect')
    from '{}/rollouts/*.parquet' group by revision order by split_part(revision, '/step-', 2)::int"""


def measure(folder: Path) -> Iterator[Result]:
    for name, share, steps in (("the task's start", 0, 30), ("saved states for half of the groups", 0.5, 46)):
        curves = [_curve(folder / f"{share}-{seed}", steps, share, seed) for seed in SEEDS]
        detail = "; ".join(" ".join(f"{rate:.2f}" for rate in curve) for curve in curves)
        detail = f"for each seed, in spans of {MODEL_CALLS // N_SPANS} model calls: {detail}"
        yield Result(
            f"The last pass rate, training from {name}", detail, fmean(curve[-1] for curve in curves), 0.5, unit=""
        )


def _curve(folder: Path, steps: int, share: float, seed: int) -> list[float]:
    folder.mkdir()
    service = Service(folder, [], {})
    service.path = EXAMPLE / "job.yaml"
    service.serve(f"output={service.output}")
    command = [ROOT / ".tools/model/bin/python", EXAMPLE / "train.py", service.output, *map(str, (steps, share, seed))]
    try:
        subprocess.run(
            command, env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}, check=True, capture_output=True
        )
    finally:
        service.stop()
    calls, passed, played = 0, [0.0] * N_SPANS, [0] * N_SPANS
    for step_calls, step_passed, step_played in duckdb.sql(_BY_STEP.format(service.output)).fetchall():
        if (span := calls * N_SPANS // MODEL_CALLS) < N_SPANS:
            passed[span], played[span] = passed[span] + (step_passed or 0), played[span] + step_played
        calls += step_calls
    assert calls >= MODEL_CALLS * 0.97, f"The run made only {calls} model calls."
    return [each / count for each, count in zip(passed, played, strict=True)]
