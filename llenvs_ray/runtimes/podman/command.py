"""Podman's command line, for the few things that its API does not offer or does worse."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from llenvs_ray.runtimes.deadlines import LONG_SECONDS
from llenvs_ray.runtimes.programs import ENV, run, ulimits, which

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

    def unpacking_variables(self) -> dict[str, str]:
        """Return the variables for a pull, a load or a build.

        Podman would refuse an image with a file whose owner lies beyond this user's subuid range. With these, such a
        file belongs to root, as under podman-hpc.
        """
        return _unpacking_variables(tuple(self("info")))


podman = PodmanCommand()


@cache
def _unpacking_variables(info: tuple[str, ...]) -> dict[str, str]:
    found = run([*info, "--format={{.Host.Security.Rootless}} {{.Store.GraphDriverName}}"], LONG_SECONDS)
    is_rootless, _, driver = found.stdout.strip().partition(" ")
    if is_rootless != "true" or driver not in ("overlay", "vfs"):
        return {}
    return {"STORAGE_OPTS": ",".join(filter(None, [ENV.get("STORAGE_OPTS"), f"{driver}.ignore_chown_errors=true"]))}


def ulimit_options() -> list[str]:
    return [f"--ulimit={name}={value}:{value}" for name, value in ulimits().items()]
