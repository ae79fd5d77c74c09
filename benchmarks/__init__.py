"""Each benchmark measures the engine and a baseline in the same run, and reports their ratio."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # The benchmarks use the helpers in tests/support.
