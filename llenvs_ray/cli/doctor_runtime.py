"""For `llenvs-ray doctor JOB`: starts, saves and restores the job's own containers on this node."""

from collections.abc import Sequence, Set
from dataclasses import replace

import typer

from llenvs_ray.cli.doctor import WITHOUT, show, with_setup_advice
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import LlenvsError, RolloutError
from llenvs_ray.restore.self_test import why_no_snapshot
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.launchers.gvisor.launcher import check_supported
from llenvs_ray.runtimes.podman.limits import unenforced
from llenvs_ray.runtimes.scratch import cache_limit, is_in_memory
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.scheduler.preparation import TaskPreparer, may_move
from llenvs_ray.tasks.task import Task

_TASKS_TO_TRY = 5
"""Of each kind, on different images. One task that is at fault says nothing about the node."""
_LIMITS = {"cpu": "CPU", "memory": "memory", "pids": "processes"}


class RuntimeExamination:
    """Prints one line for each check of one `environment_type`."""

    def __init__(self, job: Job, kind: str, runtime: Runtime, wanted: Set[str | None]) -> None:
        """`wanted` has the job's restore method, and the kind of snapshot that `--require` names."""
        self._job, self._kind, self._runtime, self._wanted = job, kind, runtime, wanted
        self._preparer = TaskPreparer({kind: runtime}, job.environment, restore=job.restore)
        self._has_tried_a_start = False
        self.can_take_part = False
        """Whether some of the job's containers start on this node, with the snapshots that are insisted on."""

    async def run(self, tasks: Sequence[Task]) -> bool:
        """Return whether tasks with and without a network start, and the snapshots that are insisted on work."""
        kinds = {
            "containers": [task for task in tasks if not task.network],
            "network": [task for task in tasks if task.network],
        }
        started = [await self._show_start(name, some) for name, some in kinds.items() if some]
        if not (prepared := next(filter(None, reversed(started)), None)):
            self.can_take_part = not self._has_tried_a_start  # Images that do not build are not the node's fault.
            return False
        self.can_take_part = await self._show_snapshots(prepared)
        if self._runtime.builds_images:
            self._show_limits()
        return self.can_take_part and all(started)

    async def _show_start(self, name: str, tasks: Sequence[Task]) -> PreparedTask | None:
        problem = None
        for task in list({task.image.identity: task for task in tasks}.values())[:_TASKS_TO_TRY]:
            try:
                if isinstance(prepared := await self._preparer.prepare(task), RolloutError):
                    raise prepared
                self._has_tried_a_start = True
                await (await Sandbox.start(prepared)).close()
            except LlenvsError as error:
                problem = problem or str(error)
            else:
                self._show(name, None)
                return prepared
        self._show(name, problem)
        return None

    async def _show_snapshots(self, prepared: PreparedTask) -> bool:
        """A job runs under `auto` even if snapshots fail, and so only the kinds that are named have to work."""
        needed, is_auto = self._wanted & {"snapshot_fs", "snapshot_exact", "gvisor"}, self._job.restore == "auto"
        tried = needed | ({"snapshot_fs", "snapshot_exact"} if is_auto and self._runtime.builds_images else set())
        if self._kind == "gvisor":
            needed = {"snapshot_exact" if each == "gvisor" else each for each in needed}
            tried = needed | tried - {"snapshot_fs", "gvisor"}
        works = set()
        for method in [each for each in ("snapshot_fs", "snapshot_exact") if each in tried]:
            problem = await _why_no_copy(replace(prepared, may_be_dumped=True), memory=method == "snapshot_exact")
            if self._show(method, problem, WITHOUT[method] * (self._kind != "gvisor")):
                works.add(method)
        may_use_gvisor = "gvisor" in tried or (is_auto and may_move(self._job.environment, prepared.task))
        if may_use_gvisor and show("gvisor", await _why_no_gvisor(prepared), WITHOUT["gvisor"]):
            works.add("gvisor")
        if self._job.restore in works | {"auto", "replay"}:
            self._tell("restore", _restore_methods(works) if is_auto else self._job.restore)
        return needed <= works

    def _show_limits(self) -> None:
        if self._kind in ("gvisor", "apptainer-hpc"):
            self._tell("limits", f"none on CPU, memory or processes, as always under {self._kind}")
        else:
            lacking = ", ".join(name for controller, name in _LIMITS.items() if controller in unenforced())
            self._show("limits", lacking and f"none on {lacking}", WITHOUT["limits"])
        if self._runtime.other_user_marks:
            advice = "Ask an administrator for 65,536 ids in /etc/subuid and /etc/subgid, and for newuidmap."
            self._show("users", "containers have only root", f"Tasks that need others move or are refused. {advice}")
        if is_in_memory(self._runtime.scratch.resolve().parent):
            cache_gb = cache_limit(self._job.snapshots.cache_bytes) / 1e9
            self._tell("memory", f"the scratch folder is in memory, so its cache is limited to {cache_gb:.1f} GB")

    def _show(self, name: str, problem: str | None, consequence: str = "") -> bool:
        return show(self._label(name), problem, consequence)

    def _tell(self, name: str, text: str) -> None:
        typer.echo(f"{self._label(name):<15} {text}")

    def _label(self, name: str) -> str:
        return name if self._kind == "podman" else f"{self._kind}:{name}"


async def _why_no_copy(prepared: PreparedTask, *, memory: bool) -> str | None:
    problem = prepared.why_no_snapshot(memory=memory)
    if problem and problem != prepared.runtime.why_no_memory:
        return problem
    problem = await why_no_snapshot(prepared.runtime, prepared.image, memory=memory, like=prepared)
    if not (memory and prepared.runtime.builds_images):
        return problem
    return with_setup_advice(problem, "runsc" if prepared.params.environment_type == "gvisor" else "criu")


async def _why_no_gvisor(prepared: PreparedTask) -> str | None:
    moved = prepared.moved_to_gvisor()
    try:
        check_supported(moved.container_spec(entrypoint=True))
        return await _why_no_copy(moved, memory=True)
    except LlenvsError as error:
        return str(error)


def _restore_methods(works: Set[str]) -> str:
    files = "snapshot_fs" if "snapshot_fs" in works else "snapshot_exact" if "snapshot_exact" in works else "replay"
    processes = "snapshot_exact" if "snapshot_exact" in works else "gVisor" if "gvisor" in works else "nothing"
    return f"files by {files}, and running processes by {processes}"
