"""Which differences in a step's output make a replay unfaithful."""

import pytest

from llenvs_ray.core.records import Turn
from llenvs_ray.restore.comparison import step_difference


@pytest.mark.parametrize(
    ("recorded", "replayed", "differs"),
    [
        ("[1]+  Done  sleep 1\nok", "ok", False),
        ("root 0 Jan  2 03:04 file", "root 0 Dec 29 10:11 file", False),
        ("environment: line 190: cd: /app: No such file", "environment: line 211: cd: /app: No such file", False),
        ("environment: line 190: cd: /app: No such file", "environment: line 190: cd: /app: Not a directory", True),
        ("run.sh: line 3: failed", "run.sh: line 4: failed", True),
        ("a\nb", "a", True),
    ],
)
def test_only_job_notices_times_and_the_engines_own_line_numbers_are_ignored(recorded, replayed, differs):
    assert bool(step_difference(0, Turn("x", recorded, 0), Turn("x", replayed, 0))) is differs
