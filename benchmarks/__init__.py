"""Each benchmark measures the engine and a baseline in the same run, and reports their ratio."""

import sys
from pathlib import Path

# The benchmarks use the helpers in tests/support, and the client.
sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("tests", "client")]
