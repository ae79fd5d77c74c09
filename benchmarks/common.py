"""Helpers that the benchmarks share: a trivial task, direct calls to Podman, and the result type."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from llenvs_ray.core.params import EnvParams
from llenvs_ray.env.episode import Episode
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.podman.command import podman, ulimit_options
from llenvs_ray.runtimes.programs import ENV
from llenvs_ray.sandbox.prepared_task import prepare_task
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.task import load_task

IMAGE = "localhost/llenvs-ray-base"


@dataclass(frozen=True)
class Result:
    """One measurement and its target. `ratio` is a ratio to the baseline, unless `unit` names another unit."""

    name: str
    detail: str
    ratio: float
    target: float
    higher_is_better: bool = True
    unit: str = "x"

    @property
    def met(self) -> bool:
        return self.ratio >= self.target if self.higher_is_better else self.ratio <= self.target

    def __str__(self) -> str:
        bound = "at least" if self.higher_is_better else "at most"
        verdict = "met" if self.met else "MISSED"
        return (
            f"{self.name}: {self.ratio:.2f}{self.unit} ({bound} {self.target:g}{self.unit}: {verdict})\n  {self.detail}"
        )


def write_task(folder: Path, dockerfile: str | None = None) -> Path:
    """Write a task that always passes. It uses the base image, extended by the lines in `dockerfile` if given."""
    image = "" if dockerfile else f'docker_image = "{IMAGE}"\n'
    files = {
        "task.toml": f'[environment]\n{image}network_mode = "no-network"\n',
        "instruction.md": "Run the commands.\n",
        "tests/test.sh": "#!/bin/bash\necho 1 >/logs/verifier/reward.txt\n",
    } | ({"environment/Dockerfile": f"FROM {IMAGE}\n{dockerfile}\n"} if dockerfile else {})
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


async def open_episode(runtime: Runtime, task: Path, **params: object) -> Episode:
    """Start a container for the task in this process, without Ray, and return its episode."""
    return Episode(
        await Sandbox.start(await prepare_task(runtime, load_task(task), EnvParams(max_steps=1000, **params)))
    )


def run_job(job: dict[str, object], folder: Path) -> None:
    """Write the job to a file in `folder`, and run it with `llenvs-ray run`."""
    (folder / "job.yaml").write_text(json.dumps(job))
    command = [Path(sys.executable).with_name("llenvs-ray"), "run", folder / "job.yaml"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def plain(*arguments: str) -> str:
    """Run a Podman command directly, without the engine, and return its output."""
    return subprocess.run(podman(*arguments), env=ENV, check=True, capture_output=True, text=True).stdout.strip()


def plain_start() -> str:
    """Start an idle container directly with Podman, and return its id."""
    return plain("run", "--detach", "--network=none", *ulimit_options(), IMAGE, "sleep", "infinity")


@contextmanager
def removing(container: str) -> Iterator[str]:
    """Remove the container when the block ends."""
    try:
        yield container
    finally:
        plain("rm", "--force", "--time=0", container)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    """Call `work` with the arguments, and return how many seconds it took."""
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began
