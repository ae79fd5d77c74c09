"""Polls the node's disk and memory while rollouts run, in one thread for each process and runtime.

A shortage can be over before a step is, and what caused it can be deleted or killed by then. So the thread polls more
often the less is free, and measures what each rollout holds whenever the free amount has halved.
"""

import asyncio
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from llenvs_ray.core import blame
from llenvs_ray.core.blame import Blame, ResourceShare
from llenvs_ray.core.errors import LlenvsError
from llenvs_ray.node.disk import RESERVE, NodeResource, ResourceLevel, disk_levels, lacks_room, recent_disk_levels
from llenvs_ray.node.memory import MemoryCgroup, kills_on_machine, memory_level
from llenvs_ray.runtimes import procfs
from llenvs_ray.runtimes.base import Container, Runtime
from llenvs_ray.runtimes.scratch import is_in_memory

FASTEST_USE: dict[NodeResource, float] = {"bytes": 2e9, "inodes": 1e5, "memory": 4e9}
"""The most that a program can plausibly take in a second, which sets how often to poll."""
_PAUSE_SECONDS = (0.02, 0.25)
_MEASURING_SECONDS, _IDLE_SECONDS = 60, 5


@dataclass(eq=False)
class RolloutUsage:
    """What one rollout has on the node, and what the monitor has found out about it."""

    allowances: dict[NodeResource, int]
    disk_at_start: dict[NodeResource, ResourceLevel]
    containers: dict[Container, MemoryCgroup] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    """The names of all containers that the rollout has had, since a removed one's files stay for a moment."""
    shortage: tuple[NodeResource, Blame] | None = None
    """The first shortage that the rollout met and was not found to have caused."""
    has_filled_disk: bool = False


@dataclass
class _ResourceHistory:
    most_free: int = 0
    recent_free: int = 0
    """The most that was free since the last measurement."""
    was_short: bool = False
    measured_at: int = 0
    """The free amount at the time when `shares` were measured."""
    shares: dict[RolloutUsage, ResourceShare] = field(default_factory=dict)


class NodeMonitor:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.scratch = runtime, runtime.scratch
        self._rollouts: Counter[RolloutUsage] = Counter()
        self._histories = {resource: _ResourceHistory() for resource in RESERVE}
        self._limits: set[Path] = set()
        self._written = self._last_free = 0
        self._kills = kills_on_machine()
        self._polling, self._registering = threading.Lock(), threading.Lock()
        self._is_running = self._is_assigning_blame = False

    def open(self, rollout: RolloutUsage) -> None:
        """Start watching a rollout. Each `open` needs a `close`."""
        with self._registering:
            self._rollouts[rollout] += 1
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="llenvs-ray-monitor", daemon=True).start()

    def close(self, rollout: RolloutUsage) -> None:
        with self._registering:
            self._rollouts[rollout] -= 1
            if self._rollouts[rollout] <= 0:
                del self._rollouts[rollout]

    async def catch_up(self, *, kills: bool) -> None:
        """Poll at once if there is a sign of a shortage. Without `kills`, a very recent OOM kill may be missed."""
        is_full = lacks_room(recent_disk_levels(self.scratch))
        if self._is_assigning_blame or is_full or (kills and kills_on_machine() != self._kills):
            await self.poll_now()

    def bytes_written(self) -> int:
        """Return by how much the disk's free space has fallen so far. What was freed in between is not taken off."""
        return self._note_disk(disk_levels(self.scratch))

    def _note_disk(self, levels: dict[NodeResource, ResourceLevel]) -> int:
        with self._registering:
            free = levels["bytes"].free if "bytes" in levels else memory_level(()).free  # A ramfs has no size.
            self._written, self._last_free = self._written + max(self._last_free - free, 0), free
            return self._written

    async def poll_now(self) -> None:
        await asyncio.to_thread(self._poll)

    def _run(self) -> None:
        busy_at = time.monotonic()
        while True:
            pause = self._poll()
            with self._registering:
                busy_at = time.monotonic() if self._rollouts else busy_at
                if pause is None or time.monotonic() - busy_at > _IDLE_SECONDS:
                    self._is_running = False
                    return
            time.sleep(pause)

    def _poll(self) -> float | None:
        """Return how long the next poll can wait, or None once the runtime is closed."""
        with self._polling:
            with self._registering:
                rollouts = list(self._rollouts)
            self._track_limits(rollouts)
            levels, kills = self._levels(), kills_on_machine()
            self._note_disk(levels)
            short = [resource for resource, level in levels.items() if level.free < RESERVE[resource]]
            self._is_assigning_blame = bool(short) or kills != self._kills
            if kills != self._kills:
                self._assign_kill_blame(rollouts)
                self._kills = kills
            for resource, level in levels.items():
                self._track(resource, level, rollouts)
            for resource in short:
                self._assign_disk_blame(resource, rollouts)
            self._is_assigning_blame = False
        pause = min(level.free / FASTEST_USE[resource] for resource, level in levels.items())
        return min(max(pause, _PAUSE_SECONDS[0]), _PAUSE_SECONDS[1]) if self.scratch.exists() else None

    def _levels(self) -> dict[NodeResource, ResourceLevel]:
        return disk_levels(self.scratch) | {"memory": memory_level(self._limits)}

    def _track_limits(self, rollouts: list[RolloutUsage]) -> None:
        limits = {limit for each in rollouts for group in list(each.containers.values()) for limit in group.limited_by}
        if not limits <= self._limits:
            self._limits = limits | set(filter(Path.exists, self._limits))
            self._histories["memory"] = _ResourceHistory()

    def _track(self, resource: NodeResource, level: ResourceLevel, rollouts: list[RolloutUsage]) -> None:
        history, is_short = self._histories[resource], level.free < RESERVE[resource]
        history.most_free, history.recent_free = (
            max(history.most_free, level.free),
            max(history.recent_free, level.free),
        )
        if not is_short and _has_recovered(resource, history.measured_at, level):
            history.shares = {}
        if not history.was_short and (is_short or level.free < history.recent_free / 2):
            history.recent_free = level.free
            with suppress(LlenvsError, TimeoutError):  # A rollout that was not measured is never blamed.
                shares = self._measure(resource, level, rollouts)
                is_late = _has_recovered(resource, level.free, self._levels().get(resource, level))
                if not (is_late or (resource == "memory" and kills_on_machine() != self._kills)):
                    history.shares, history.measured_at = shares, level.free
        history.was_short = is_short

    def _measure(
        self, resource: NodeResource, level: ResourceLevel, rollouts: list[RolloutUsage]
    ) -> dict[RolloutUsage, ResourceShare]:
        if resource == "memory":
            held = {rollout: sum(map(procfs.memory_held, _pids(rollout))) for rollout in rollouts}
            if is_in_memory(self.scratch.resolve().parent):
                files, _ = self._files_held("bytes", rollouts)
                held = {rollout: held[rollout] + files[rollout] for rollout in rollouts}
            taken = dict.fromkeys(rollouts, self._histories[resource].most_free - level.free)
        else:
            held, in_all = self._files_held(resource, rollouts)
            falls = {rollout: rollout.disk_at_start.get(resource, level).free - level.free for rollout in rollouts}
            taken = {rollout: max(fall, in_all) for rollout, fall in falls.items()}
        return {
            each: ResourceShare(held[each], taken[each], each.allowances[resource], level.capacity) for each in rollouts
        }

    def _files_held(self, resource: NodeResource, rollouts: list[RolloutUsage]) -> tuple[dict[RolloutUsage, int], int]:
        """Return the bytes or the inodes of each rollout's files, and those of all containers together."""
        usage = asyncio.run(asyncio.wait_for(self._runtime.disk_usage(), _MEASURING_SECONDS))
        sizes = {name: size if resource == "bytes" else inodes for name, (size, inodes) in usage.items()}
        held = {}
        for rollout in rollouts:
            held[rollout] = sum(size for name, size in sizes.items() if name.startswith(tuple(rollout.names)))
            held[rollout] += sum(map(procfs.deleted_bytes, _pids(rollout))) if resource == "bytes" else 0
        return held, sum(sizes.values())

    def _assign_disk_blame(self, resource: NodeResource, rollouts: list[RolloutUsage]) -> None:
        for rollout in rollouts:
            if (found := blame.for_shortage(self._share(resource, rollout))) == "policy":
                rollout.has_filled_disk = True
            else:
                rollout.shortage = rollout.shortage or (resource, found)

    def _assign_kill_blame(self, rollouts: list[RolloutUsage]) -> None:
        files_in_memory = cache(partial(self._files_in_memory, rollouts))
        for rollout in rollouts:
            for group in filter(MemoryCgroup.has_new_kills, list(rollout.containers.values())):
                found = blame.for_memory_kill(
                    self._share("memory", rollout),
                    at_own_limit=group.has_hit_own_limit(),
                    files_take_memory=group.is_filled_by(files_in_memory().get(rollout, 0)),
                )
                if found != "policy":
                    rollout.shortage = rollout.shortage or ("memory", found)

    def _files_in_memory(self, rollouts: list[RolloutUsage]) -> dict[RolloutUsage, int]:
        with suppress(LlenvsError, TimeoutError):
            if is_in_memory(self.scratch.resolve().parent):
                return self._files_held("bytes", rollouts)[0]
        return {}

    def _share(self, resource: NodeResource, rollout: RolloutUsage) -> ResourceShare:
        return self._histories[resource].shares.get(rollout, ResourceShare(0, 0, 0, 0))


_monitors: dict[Path, NodeMonitor] = {}


def monitor_of(runtime: Runtime) -> NodeMonitor:
    """Return this process's monitor for a runtime. Making a new one drops the monitors of closed runtimes."""
    scratch = runtime.scratch
    if monitor := _monitors.get(scratch):
        return monitor
    for closed in [folder for folder in list(_monitors) if not folder.exists()]:
        _monitors.pop(closed, None)
    return _monitors.setdefault(scratch, NodeMonitor(runtime))


def _has_recovered(resource: NodeResource, before: int, now: ResourceLevel) -> bool:
    """Return whether the shortage is over. Memory needs a wide margin, because the file cache makes it fluctuate."""
    return now.free > 2 * before + (now.capacity // 10 if resource == "memory" else RESERVE[resource])


def _pids(rollout: RolloutUsage) -> list[int]:
    return [
        host_handle.pid for each in list(rollout.containers) if (host_handle := each.host_handle) and host_handle.pid
    ]
