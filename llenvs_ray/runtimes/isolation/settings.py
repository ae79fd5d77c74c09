"""What the helper is told about one grading."""

from typing import TypedDict

TESTS, LOGS = "/tests", "/logs/verifier"


class Confinement(TypedDict):
    """What the runtime gives each process of a container, beyond its namespaces, cgroups and capabilities."""

    env: dict[str, str]
    rlimits: dict[str, tuple[int, int]]
    seccomp: str
    """A BPF program in hexadecimal, or nothing."""
    apparmor: str
    no_new_privileges: bool


class IsolationSettings(Confinement):
    pid: int
    """The container's first process, as the node numbers it."""
    folder: str
    """An empty folder on the node, for the private directories."""
    shows_tests: bool
    """Whether the container's other processes may read the tests."""
    oom_score: int
