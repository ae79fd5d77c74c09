"""`llenvs-ray doctor`: finds out what works here by trying it on the base image."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack

import typer

from llenvs_ray.cli.text import printable
from llenvs_ray.core.errors import JobError, LlenvsError, MachineError, RolloutError
from llenvs_ray.core.params import EnvParams
from llenvs_ray.restore.self_test import why_no_snapshot
from llenvs_ray.runtimes.base import ContainerSpec, Image, Runtime
from llenvs_ray.runtimes.launchers.container import DaemonContainer
from llenvs_ray.runtimes.podman.command import BASE_IMAGE
from llenvs_ray.runtimes.podman.limits import unenforced
from llenvs_ray.runtimes.programs import which
from llenvs_ray.runtimes.registry import open_runtime
from llenvs_ray.sandbox.channel import Channel
from llenvs_ray.sandbox.prepared_task import IDLE
from llenvs_ray.tasks.images import ImageSource

_WITHOUT = {
    "containers": "No job can run.",
    "network": 'Only tasks with network_mode = "no-network" can run, unless a job sets `share_host_network`.',
    "quick_start": "Podman starts every container, which takes several times longer, and none can be dumped.",
    "limits": "One rollout can starve the others.",
    "snapshot_fs": "Every state is restored by replay. LLENVS_RAY_SCRATCH picks another folder for overlays.",
    "snapshot_exact": "States with running processes get no value, unless they run under gVisor.",
    "gvisor": "`environment_type: gvisor` cannot run.",
}
_NOTES = {
    "gvisor": " (exact snapshots, and no limits on CPU, memory or processes)",
    "apptainer-hpc": " (no limits on CPU, memory or processes)",
}


def examine(required: str | None) -> bool:
    """Print one line for each check. Return whether jobs can run, with the `required` kind of snapshot."""

    async def show_all(runtime: Runtime) -> set[str]:
        return {name async for name, problem in _checks(runtime) if not show(name, problem, _WITHOUT[name])}

    with ExitStack() as stack:
        try:
            runtime = stack.enter_context(open_runtime())
        except MachineError as error:
            show("podman", str(error))
            works = False
        else:
            typer.echo(f"{'podman':<15} ok ({'rootless' if os.geteuid() else 'as root'})")
            works = not asyncio.run(show_all(runtime)) & {"containers", required}
    others = [show(kind, _why_not_open(kind)) for kind in ("podman-hpc", "apptainer-hpc")]
    return works or (any(others) and not required and not which("podman"))


def show(name: str, problem: str | None, consequence: str = "") -> bool:
    """Print a check's result, and return whether it passed."""
    verdict = f"no: {printable(problem).rstrip('.')}. {consequence}" if problem else "ok" + _NOTES.get(name, "")
    typer.echo(f"{name:<15} {verdict}".rstrip())
    return not problem


def _why_not_open(kind: str) -> str | None:
    try:
        with open_runtime(EnvParams(environment_type=kind)):
            return None
    except LlenvsError as error:
        return str(error).removeprefix(f"`environment_type` {kind} cannot work here: ")


async def _checks(runtime: Runtime) -> AsyncIterator[tuple[str, str | None]]:
    try:
        image = await runtime.image(ImageSource(BASE_IMAGE, BASE_IMAGE))
    except RolloutError:
        advice = "Run `make setup` in a checkout, or give `doctor` a job, such as the one that `init` writes."
        raise MachineError(f"The image {BASE_IMAGE} is missing. {advice}") from None
    problem = await _why_no_start(runtime, ContainerSpec(image, IDLE, cpus=1, memory_mb=256))
    yield "containers", problem
    if not problem:
        yield "network", await _why_no_start(runtime, ContainerSpec(image, IDLE, network=True))
        yield "quick_start", await _why_no_quick_start(runtime, image)
        yield "limits", f"cgroups do not enforce {', '.join(sorted(unenforced()))}" if unenforced() else None
        yield "snapshot_fs", await why_no_snapshot(runtime, image, memory=False)
        yield "snapshot_exact", await why_no_snapshot(runtime, image, memory=True)
    yield "gvisor", await _why_no_gvisor(image)


async def _why_no_quick_start(runtime: Runtime, image: Image) -> str | None:
    await (container := await runtime.start(ContainerSpec(image, IDLE, cpus=1, memory_mb=256))).remove()
    if isinstance(container, DaemonContainer):
        return None
    return runtime.why_no_layers or ("runc fails without Podman" if which("runc") else "runc is not installed")


async def _why_no_gvisor(image: Image) -> str | None:
    try:
        with open_runtime(EnvParams(environment_type="gvisor")) as runtime:
            return await why_no_snapshot(runtime, image, memory=True)
    except JobError as error:
        return str(error).partition(": ")[2]


async def _why_no_start(runtime: Runtime, spec: ContainerSpec) -> str | None:
    try:
        container = await runtime.start(spec)
        try:
            (await Channel.open(container)).close()
        finally:
            await container.remove()
    except RolloutError as error:
        return str(error)
    return None
