"""Where the checkout, its example tasks and the `llenvs-ray` program are."""

import sys
from pathlib import Path

CLI = str(Path(sys.executable).with_name("llenvs-ray"))
ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests"
EXAMPLES = ROOT / "configs" / "tasks"
STARTER = ROOT / "llenvs_ray" / "example"
