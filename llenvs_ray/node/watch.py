"""Tells whether the node disturbed one rollout, by a shortage that the rollout did not cause or by a suspension."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from llenvs_ray.core.errors import DiskFullError, OtherUserError, OutOfMemoryError, RolloutError, SuspendedError
from llenvs_ray.core.suspension import suspended_since, suspended_so_far
from llenvs_ray.node.disk import is_full, recent_disk_levels
from llenvs_ray.node.memory import MemoryCgroup
from llenvs_ray.node.monitor import RolloutUsage, monitor_of
from llenvs_ray.runtimes.base import Container, Runtime
from llenvs_ray.tasks.task import Task

_ALLOWED_MB, _ALLOWED_INODES = 1024, 100_000
"""What a rollout may use of disk or memory without blame, if its task states no need."""
_current: ContextVar["NodeWatch | None"] = ContextVar("watch", default=None)


class NodeWatch:
    def __init__(self, runtime: Runtime, task: Task, *, caller_may_pause: bool = False) -> None:
        """`caller_may_pause` is for the Python API, whose user may stop the program between two steps."""
        self._monitor, self._caller_may_pause = monitor_of(runtime), caller_may_pause
        self._suspended, self._task_name = suspended_so_far(), task.key.name
        self._marks = runtime.other_user_marks
        storage_mb = task.harbor.config.environment.storage_mb
        disk, memory = (2**20 * (stated or _ALLOWED_MB) for stated in (storage_mb, task.memory_mb))
        self._usage = RolloutUsage(
            {"bytes": disk, "inodes": _ALLOWED_INODES, "memory": memory}, recent_disk_levels(self._monitor.scratch)
        )

    @staticmethod
    def current(runtime: Runtime, task: Task) -> "NodeWatch":
        """Return the watch whose `covering` block the caller is in, or else a new one."""
        return _current.get() or NodeWatch(runtime, task, caller_may_pause=True)

    @contextmanager
    def covering(self) -> Iterator[None]:
        """Count the containers that start in this block as the rollout's own, such as those that grade it."""
        self._monitor.open(self._usage)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self._monitor.close(self._usage)

    def add(self, container: Container, memory_mb: int | None) -> None:
        if host_handle := container.host_handle:
            self._usage.containers[container] = MemoryCgroup(host_handle.pid, memory_mb)
            self._usage.names = self._usage.names | {host_handle.name}  # The monitor may be reading the old set.
            self._monitor.open(self._usage)

    async def remove(self, container: Container) -> None:
        """Stop watching a container. Call this while its cgroup still exists."""
        if container in self._usage.containers:
            await self._monitor.catch_up(kills=True)
        if self._usage.containers.pop(container, None):
            self._monitor.close(self._usage)

    async def check(self, *, kills: bool = True) -> None:
        """Raise if the rollout was disturbed. Without `kills` this costs less, and may miss the latest OOM kill."""
        if seconds := await suspended_since(self._suspended):
            raise SuspendedError(f"The engine was suspended for {seconds:.0f} s, so time limits may have run out.")
        await self._monitor.catch_up(kills=kills and bool(self._usage.containers))
        if (program := self._wanted_other_user()) is not None:
            raise OtherUserError(
                f"Task {self._task_name} needs several users: `{program}` wanted one other than root. Ask for a range "
                "in /etc/subuid and /etc/subgid, and for newuidmap."
            )
        if not self._usage.shortage:
            return
        resource, blame = self._usage.shortage
        error: RolloutError
        if resource == "memory":
            error = OutOfMemoryError("The node ran out of memory, so the kernel may have killed a command.")
        else:
            where = self._monitor.scratch.resolve().parent
            error = DiskFullError(f"The disk of {where} ran out of {resource}, so commands may have failed.")
        error.blame = blame
        raise error

    def _wanted_other_user(self) -> str | None:
        """Return a program of the rollout that was told that it had changed a user, and had not."""
        names = tuple(self._usage.names)
        marks = (mark for mark in self._marks.glob("*") if mark.name.startswith(names)) if self._marks else iter(())
        return next((mark.read_text(errors="replace") for mark in marks), None)

    async def forgive_pause(self) -> float:
        """Before a step, excuse a suspension of a caller that may pause, and return its length in seconds."""
        seconds = await suspended_since(self._suspended) if self._caller_may_pause else 0
        self._suspended += seconds
        return seconds

    async def keeps_disk_full(self) -> bool:
        """Whether the disk is full now, and this rollout is the cause."""
        if not is_full(self._monitor.scratch):
            return False
        await self._monitor.poll_now()
        return self._usage.has_filled_disk and not self._usage.shortage
