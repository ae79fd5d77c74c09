"""Images in the user's ordinary Podman store. One that is there is never pulled or built again."""

import asyncio
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import AsyncFileLock

from llenvs_ray.core.errors import BuildError, MachineError
from llenvs_ray.core.files import publish, staged
from llenvs_ray.runtimes.base import Image
from llenvs_ray.runtimes.podman.client import Client, NotFoundError
from llenvs_ray.runtimes.podman.command import ENV, podman, ulimits
from llenvs_ray.runtimes.sessions import SOCKETS
from llenvs_ray.tasks.images import Healthcheck, ImageSource, health_argv

TASK_IMAGES = "localhost/llenvs-ray-task"
_LOG_TAIL_BYTES = 2000


async def ensure_image(client: Client, source: ImageSource) -> Image:
    name = source.reference or f"{TASK_IMAGES}:{source.identity}"
    if image := await _find(client, name):
        return image
    if source.reference and name.startswith("localhost/"):
        raise BuildError(f"The image {name} is not in Podman's store. Build it there; `make setup` builds the base.")
    lock = SOCKETS / f"llenvs-ray.{os.geteuid()}.{source.identity}.lock"
    async with AsyncFileLock(lock):
        try:
            if not await _find(client, name):
                await _run(_build(source, name) if source.context else podman("pull", _qualified(name)), source)
        finally:
            lock.unlink(missing_ok=True)
    if image := await _find(client, name):
        return image
    raise BuildError(f"Podman made the image {name}, but does not list it.")


async def export_image(client: Client, image: Image, archive: Path) -> None:
    """In the image's own format, because a conversion would give it another id."""
    is_oci = "oci" in (await client.podman("get", f"/images/{image.id}/json"))["ManifestType"]
    command = podman("save", "--quiet", f"--format={'oci' if is_oci else 'docker'}-archive", image.id)
    with staged(archive.parent) as file:
        with file.open("wb") as output:
            done = await asyncio.to_thread(subprocess.run, command, env=ENV, stdout=output, stderr=subprocess.PIPE)
        if done.returncode:
            raise MachineError(f"Cannot write {archive}: {done.stderr.decode(errors='replace').strip()[-300:]}")
        publish(file, archive)


async def earlier_image(client: Client, image_id: str, archive: Path) -> Image | None:
    if not await _find(client, image_id) and archive.exists():
        with archive.open("rb") as file:
            await asyncio.to_thread(subprocess.run, podman("load"), env=ENV, stdin=file, capture_output=True)
        with suppress(NotFoundError):  # A damaged archive loads nothing, or an image with another id.
            await client.podman("post", f"/images/{image_id}/tag", repo=TASK_IMAGES, tag=image_id[:32])
    return await _find(client, image_id)


def remove_task_images() -> int:
    listing = podman("images", "--format={{.Repository}}:{{.Tag}}", f"--filter=reference={TASK_IMAGES}")
    found = subprocess.run(listing, env=ENV, capture_output=True, text=True).stdout.split()
    names = {name for name in found if name.startswith(f"{TASK_IMAGES}:")}
    return sum(subprocess.run(podman("rmi", name), env=ENV, capture_output=True).returncode == 0 for name in names)


def _build(source: ImageSource, name: str) -> list[str]:
    options = ["--format=docker", "--layers=false", "--force-rm", "--pull=missing", f"--tag={name}"]
    options += [f"--ulimit={limit}={value}:{value}" for limit, value in ulimits().items()]
    if os.geteuid():
        options.append("--network=host")  # A private network needs /dev/net/tun, which a user may not have.
    return podman("build", *options, f"--file={source.context}/{source.dockerfile}", str(source.context))


def _qualified(name: str) -> str:
    """Tasks are written for Docker, where a name without a registry means Docker Hub."""
    first, slash, _ = name.partition("/")
    return name if slash and (first == "localhost" or "." in first or ":" in first) else f"docker.io/{name}"


async def _run(command: list[str], source: ImageSource) -> None:
    what = f"build {source.context}/{source.dockerfile}" if source.context else f"pull {source.reference}"
    pipes = asyncio.subprocess
    process = await asyncio.create_subprocess_exec(
        *command, env=ENV, stdin=pipes.DEVNULL, stdout=pipes.PIPE, stderr=pipes.STDOUT, process_group=0
    )
    assert process.stdout is not None
    tail = b""
    try:
        async with asyncio.timeout(source.timeout):
            while chunk := await process.stdout.read(2**16):
                tail = (tail + chunk)[-_LOG_TAIL_BYTES:]
            await process.wait()
    except TimeoutError:
        raise BuildError(f"Cannot {what} in {source.timeout:g} s. Raise `build_timeout_sec` in task.toml.") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            await process.wait()
    if process.returncode:
        lines = tail.decode(errors="replace").strip().splitlines()[-6:]
        raise BuildError("\n  ".join([f"Cannot {what}. Fix the task and run the job again. Podman said:", *lines]))


async def _find(client: Client, name: str) -> Image | None:
    try:
        found = await client.podman("get", f"/images/{quote(name, safe='')}/json")
    except NotFoundError:
        return None
    config = found.get("Config") or {}
    return Image(
        id=found["Id"],
        env={name: value for name, _, value in (item.partition("=") for item in config.get("Env") or ())},
        user=config.get("User") or "",
        workdir=config.get("WorkingDir") or "/",
        entrypoint=tuple(config.get("Entrypoint") or ()),
        command=tuple(config.get("Cmd") or ()),
        healthcheck=_healthcheck(found.get("Healthcheck") or {}),
    )


def _healthcheck(config: dict[str, Any]) -> Healthcheck:
    return Healthcheck(
        health_argv(config.get("Test")),
        interval=config.get("Interval", 0) / 1e9 or 30,
        timeout=config.get("Timeout", 0) / 1e9 or 30,
        start_period=config.get("StartPeriod", 0) / 1e9,
        retries=config.get("Retries") or 3,
    )
