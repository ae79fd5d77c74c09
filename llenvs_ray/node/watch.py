"""One rollout's watch on its node. It raises if the node disturbed the rollout, unless the rollout was the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from llenvs_ray.core.errors import DiskFullError, OutOfMemoryError, RolloutError, SuspendedError
from llenvs_ray.core.suspension import suspended_since, suspended_so_far
from llenvs_ray.node.disk import disk_levels, is_full
from llenvs_ray.node.memory import MemoryGroup
from llenvs_ray.node.monitor import Account, monitor_of
from llenvs_ray.runtimes.base import Container, Runtime
from llenvs_ray.tasks.task import Task

_ALLOWED_MB, _ALLOWED_INODES = 1024, 100_000
"""What a task may need of disk or memory where it does not say."""
_current: ContextVar["NodeWatch | None"] = ContextVar("watch", default=None)


class NodeWatch:
    def __init__(self, runtime: Runtime, task: Task, *, caller_may_pause: bool = False) -> None:
        """`caller_may_pause` is for the Python API, whose user may stop the program between two steps."""
        self._monitor, self._caller_may_pause = monitor_of(runtime), caller_may_pause
        self._suspended = suspended_so_far()
        config = task.harbor.config.environment
        disk, memory = (2**20 * (stated or _ALLOWED_MB) for stated in (config.storage_mb, config.memory_mb))
        self._account = Account(
            {"bytes": disk, "inodes": _ALLOWED_INODES, "memory": memory}, disk_levels(self._monitor.scratch)
        )

    @staticmethod
    def current(runtime: Runtime, task: Task) -> "NodeWatch":
        """The one that is `covering` the caller, or else a new one."""
        return _current.get() or NodeWatch(runtime, task, caller_may_pause=True)

    @contextmanager
    def covering(self) -> Iterator[None]:
        """Containers that start in this block are the rollout's too, such as those that grade it."""
        self._monitor.open(self._account)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self._monitor.close(self._account)

    def add(self, container: Container, memory_mb: int | None) -> None:
        if host_handle := container.host_handle:
            self._account.containers[container] = MemoryGroup(host_handle.pid, memory_mb)
            self._account.names = self._account.names | {host_handle.name}  # The monitor may be reading the old set.
            self._monitor.open(self._account)

    async def remove(self, container: Container) -> None:
        """Call this while the container's cgroup is still there."""
        if container in self._account.containers:
            await self._monitor.catch_up(kills=True)
        if self._account.containers.pop(container, None):
            self._monitor.close(self._account)

    async def check(self, *, kills: bool = True) -> None:
        """Raise if the rollout was disturbed. Without `kills` this costs less, and may miss the latest OOM kill."""
        if seconds := await suspended_since(self._suspended):
            raise SuspendedError(f"The engine was suspended for {seconds:.0f} s, so time limits may have run out.")
        await self._monitor.catch_up(kills=kills and bool(self._account.containers))
        if not self._account.suffered:
            return
        resource, blame = self._account.suffered
        error: RolloutError
        if resource == "memory":
            error = OutOfMemoryError("The node ran out of memory, so the kernel may have killed a command.")
        else:
            where = self._monitor.scratch.resolve().parent
            error = DiskFullError(f"The disk of {where} ran out of {resource}, so commands may have failed.")
        error.blame = blame
        raise error

    async def forgive_pause(self) -> float:
        """Call this before a step. Returns the seconds for which the caller was suspended since the last one."""
        seconds = await suspended_since(self._suspended) if self._caller_may_pause else 0
        self._suspended += seconds
        return seconds

    async def keeps_disk_full(self) -> bool:
        """Whether the disk is full now, and this rollout is the cause."""
        if not is_full(self._monitor.scratch):
            return False
        await self._monitor.catch_up(kills=False)
        return self._account.has_filled_disk and not self._account.suffered
