"""What the helper is told about one grading."""

from typing import NamedTuple

from llenvs_ray.runtimes.linux.confinement import Confinement

TESTS, LOGS = "/tests", "/logs/verifier"


class IsolationSettings(NamedTuple):
    pid: int
    """The container's first process, as the node numbers it."""
    confinement: Confinement
    folder: str
    """A folder on the node for the private directories. The helper makes it anew."""
    shows_tests: bool
    """Whether the container's other processes may read the tests."""
    oom_score: int
