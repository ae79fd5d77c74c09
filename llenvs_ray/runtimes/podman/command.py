"""Podman's command line, for the few things that its API does not offer or does worse."""

from collections.abc import Sequence
from dataclasses import dataclass

from llenvs_ray.runtimes.programs import ulimits, which

BASE_IMAGE = "localhost/llenvs-ray-base"
TASK_IMAGES = "localhost/llenvs-ray-task"


@dataclass(frozen=True)
class PodmanCommand:
    program: Sequence[str] = ("podman",)
    options: Sequence[str] = ()

    def __call__(self, command: str, *arguments: str) -> list[str]:
        """Return a command line. Options follow the subcommand, because podman-hpc passes on only those that do."""
        # crun refuses hybrid cgroups.
        runtime = ["--runtime=runc"] if which("runc") else []
        return [*self.program, command, "--log-level=error", *runtime, *self.options, *arguments]


podman = PodmanCommand()


def ulimit_options() -> list[str]:
    return [f"--ulimit={name}={value}:{value}" for name, value in ulimits().items()]
