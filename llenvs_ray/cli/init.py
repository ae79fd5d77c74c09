"""Implements `llenvs-ray init`: copies the example job, and bases it on an image that is here or can be pulled."""

import os
import shlex
from pathlib import Path

from llenvs_ray.core.errors import JobError
from llenvs_ray.core.files import new_output
from llenvs_ray.runtimes.podman.command import BASE_IMAGE, podman
from llenvs_ray.runtimes.programs import run, which

_EXAMPLE = Path(__file__).parent.parent / "example"
_PUBLIC_IMAGE = "docker.io/library/debian:bookworm-slim"
"""Used on a machine that lacks the base image. The example's tasks must therefore need nothing that this image
lacks."""


def write_example(folder: Path) -> str:
    """Write the example into `folder`, and return the message to show the user."""
    job, tasks = folder / "job.yaml", folder / "tasks"
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise JobError(f"{folder} is not a folder. Choose another name.")
    if existing := next(filter(os.path.lexists, (job, tasks)), None):
        raise JobError(f"{existing} exists already, so nothing was written. Choose another folder.")
    image = BASE_IMAGE if _has_image(BASE_IMAGE) else _PUBLIC_IMAGE
    with new_output(tasks) as staged:
        for source in filter(Path.is_file, (_EXAMPLE / "tasks").rglob("*")):
            (target := staged / source.relative_to(_EXAMPLE / "tasks")).parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source.read_bytes().replace(f"FROM {BASE_IMAGE}".encode(), f"FROM {image}".encode()))
    with new_output(job) as staged:
        staged.write_bytes((_EXAMPLE / "job.yaml").read_bytes())
    pull_note = ", which the first run pulls if Podman lacks it" if image == _PUBLIC_IMAGE else ""
    next_step = "Next" if which("podman") else "Install Podman, which is not on PATH. Then"
    command = f"llenvs-ray run {shlex.quote(str(job))}"
    return f"Wrote {job} and {tasks}, on the image {image}{pull_note}.\n{next_step}:\n\n  {command}"


def _has_image(name: str) -> bool:
    command = podman("image", "exists", name)
    return bool(which("podman")) and run(command).returncode == 0
