"""`llenvs-ray doctor`: finds out what works here by trying it on real containers."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack

import typer

from llenvs_ray.cli.doctor_image import host_image
from llenvs_ray.cli.text import printable
from llenvs_ray.core.errors import LlenvsError, MachineError, RolloutError
from llenvs_ray.core.params import EnvParams
from llenvs_ray.restore.self_test import why_no_snapshot
from llenvs_ray.runtimes.base import ContainerSpec, Image, Runtime
from llenvs_ray.runtimes.launchers.container import DaemonContainer
from llenvs_ray.runtimes.podman.limits import unenforced
from llenvs_ray.runtimes.programs import NODE_TOOLS, which
from llenvs_ray.runtimes.registry import open_runtime
from llenvs_ray.sandbox.channel import Channel
from llenvs_ray.sandbox.prepared_task import IDLE

WITHOUT = {
    "containers": "No job can run.",
    "network": 'Only tasks with network_mode = "no-network" can run, unless a job sets `share_host_network`.',
    "quick_start": "Podman starts every container, which takes several times longer, and none can be dumped.",
    "limits": "One rollout can starve the others. Ask an administrator for cgroups v2, and for a systemd user session "
    "to which they are delegated.",
    "snapshot_fs": "Every state is restored by replay. LLENVS_RAY_SCRATCH picks another folder for overlays.",
    "snapshot_exact": "States with running processes get no value, unless they run under gVisor.",
    "gvisor": "No task can run under gVisor.",
}
_NOTES = {
    "gvisor": " (exact snapshots, and no limits on CPU, memory or processes)",
    "apptainer-hpc": " (no limits on CPU, memory or processes)",
}
_SETUP = "`llenvs-ray setup`"


def examine(required: str | None) -> bool:
    """Print one line for each check. Return whether jobs can run, with the `required` kind of snapshot."""
    works = _examine_podman(required)
    others = [_examine_cluster_runtime(kind, required) for kind in ("podman-hpc", "apptainer-hpc")]
    return works or (any(others) and not which("podman"))


def show(name: str, problem: str | None, consequence: str = "") -> bool:
    """Print a check's result, and return whether it passed."""
    verdict = f"no: {printable(problem).rstrip('.')}. {consequence}" if problem else "ok" + _NOTES.get(name, "")
    verdict = " ".join(verdict.split())  # Another program's message can have several lines.
    typer.echo(f"{name:<15} {verdict}".rstrip())
    return not problem


def with_setup_advice(problem: str | None, program: str) -> str | None:
    """Add the remedy if the program is missing, or is the system's, which may be too old for the kernel."""
    if problem and _SETUP not in problem and which(program) != str(NODE_TOOLS / "bin" / program):
        return f"{problem.rstrip('.')}. Run {_SETUP} to install {program}"
    return problem


def _show_snapshot(kind: str, runtime: Runtime, method: str) -> bool:
    """Take a snapshot by `method` on an open runtime and restore it. Print the result, and return whether it worked."""
    problem = asyncio.run(_why_no_copy_of_host_image(kind, runtime, memory=method == "snapshot_exact"))
    return show(method if kind == "podman" else f"{kind}:{method}", problem, WITHOUT[method])


def _show_gvisor() -> bool:
    try:
        with open_runtime(EnvParams(environment_type="gvisor")) as runtime:
            problem = asyncio.run(_why_no_copy_of_host_image("gvisor", runtime, memory=True))
    except LlenvsError as error:
        problem = _reason("gvisor", error)
    return show("gvisor", problem, WITHOUT["gvisor"])


def _examine_podman(required: str | None) -> bool:
    async def show_all(runtime: Runtime) -> dict[str, bool]:
        return {name: show(name, problem, WITHOUT[name]) async for name, problem in _container_checks(runtime)}

    with ExitStack() as stack:
        try:
            runtime = stack.enter_context(open_runtime())
        except MachineError as error:
            return show("podman", str(error))
        typer.echo(f"{'podman':<15} ok ({'rootless' if os.geteuid() else 'as root'})")
        if (passed := asyncio.run(show_all(runtime)))["containers"]:
            passed |= {
                method: _show_snapshot("podman", runtime, method) for method in ("snapshot_fs", "snapshot_exact")
            }
    passed["gvisor"] = _show_gvisor()
    return passed["containers"] and passed[required or "containers"]


def _examine_cluster_runtime(kind: str, required: str | None) -> bool:
    with ExitStack() as stack:
        try:
            runtime = stack.enter_context(open_runtime(EnvParams(environment_type=kind)))
        except LlenvsError as error:
            return show(kind, _reason(kind, error))
        show(kind, None)
        method = "snapshot_fs" if required == "snapshot_fs" else "snapshot_exact"
        has_snapshots = _show_snapshot(kind, runtime, method)
        return not required or (has_snapshots and required == method)


def _reason(kind: str, error: LlenvsError) -> str:
    return str(error).removeprefix(f"`environment_type` {kind} cannot work here: ")


async def _container_checks(runtime: Runtime) -> AsyncIterator[tuple[str, str | None]]:
    try:
        image = await host_image(runtime)
    except RolloutError as error:
        yield "containers", str(error)
        return
    problem = await _why_no_start(runtime, ContainerSpec(image, IDLE, cpus=1, memory_mb=256))
    yield "containers", problem
    if not problem:
        yield "network", await _why_no_start(runtime, ContainerSpec(image, IDLE, network=True))
        yield "quick_start", await _why_no_quick_start(runtime, image)
        yield "limits", f"cgroups do not enforce {', '.join(sorted(unenforced()))}" if unenforced() else None


async def _why_no_copy_of_host_image(kind: str, runtime: Runtime, *, memory: bool) -> str | None:
    if not (problem := runtime.why_no_memory if memory else runtime.why_no_layers):
        try:
            image = await host_image(runtime)
        except LlenvsError as error:
            return str(error)
        problem = await why_no_snapshot(runtime, image, memory=memory)
    return with_setup_advice(problem, "runsc" if kind == "gvisor" else "criu") if memory else problem


async def _why_no_quick_start(runtime: Runtime, image: Image) -> str | None:
    await (container := await runtime.start(ContainerSpec(image, IDLE, cpus=1, memory_mb=256))).remove()
    if isinstance(container, DaemonContainer):
        return None
    return runtime.why_no_layers or "the node daemon cannot start a container by itself"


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
