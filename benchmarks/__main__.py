"""`python -m benchmarks [steps] [episodes] [restores] [workload]`. Exits with 1 if a target is missed."""

import sys
import tempfile
from pathlib import Path

from benchmarks import episodes, restores, steps, workload

BENCHMARKS = {
    "steps": steps.measure,
    "episodes": episodes.measure,
    "restores": restores.measure,
    "workload": workload.measure,
}

if set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(__doc__)
all_met = True
for name in sys.argv[1:] or BENCHMARKS:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for result in BENCHMARKS[name](Path(folder)):
            print(result, flush=True)
            all_met &= result.met
sys.exit(0 if all_met else 1)
