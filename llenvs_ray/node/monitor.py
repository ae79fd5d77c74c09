"""One thread for each process and runtime, which looks at the node's disk and memory while rollouts run.

A shortage can be over before a step is, and what caused it can be deleted or killed by then. So the thread looks more
often the less is free, and measures what each rollout holds whenever the free amount has halved.
"""

import asyncio
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from llenvs_ray.core import blame
from llenvs_ray.core.blame import Blame, ResourceShare
from llenvs_ray.core.errors import LlenvsError
from llenvs_ray.node.disk import RESERVE, Level, Resource, disk_levels, is_full
from llenvs_ray.node.memory import MemoryGroup, kills_on_machine, memory_level
from llenvs_ray.runtimes import procfs
from llenvs_ray.runtimes.base import Container, Runtime

_FASTEST_USE: dict[Resource, float] = {"bytes": 2e9, "inodes": 1e5, "memory": 4e9}
"""How much a program can take in a second."""
_PAUSE_SECONDS = (0.02, 0.25)
_MEASURING_SECONDS, _IDLE_SECONDS = 60, 5


@dataclass(eq=False)
class Account:
    """What one rollout has on the node, and what the monitor has found out about it."""

    allowances: dict[Resource, int]
    disk_at_start: dict[Resource, Level]
    containers: dict[Container, MemoryGroup] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    """Of all the containers that it has had. The files of a removed one stay for a moment."""
    suffered: tuple[Resource, Blame] | None = None
    """The first shortage that it was not found to have caused."""
    has_filled_disk: bool = False


@dataclass
class _Gauge:
    most_free: int = 0
    recent_free: int = 0
    """The most that was free since the last measurement."""
    was_short: bool = False
    measured_at: int = 0
    shares: dict[Account, ResourceShare] = field(default_factory=dict)


class Monitor:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.scratch = runtime, runtime.scratch
        self._accounts: Counter[Account] = Counter()
        self._gauges = {resource: _Gauge() for resource in RESERVE}
        self._limits: set[Path] = set()
        self._kills = kills_on_machine()
        self._looking, self._opening = threading.Lock(), threading.Lock()
        self._is_running = self._is_judging = False

    def open(self, account: Account) -> None:
        """Each `open` needs a `close`."""
        with self._opening:
            self._accounts[account] += 1
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="llenvs-ray-monitor", daemon=True).start()

    def close(self, account: Account) -> None:
        with self._opening:
            self._accounts[account] -= 1
            if self._accounts[account] <= 0:
                del self._accounts[account]

    async def catch_up(self, *, kills: bool) -> None:
        """Bring the accounts up to date. Without `kills`, one of the last moments may be missed."""
        if self._is_judging or is_full(self.scratch) or (kills and kills_on_machine() != self._kills):
            await asyncio.to_thread(self._look)

    def _run(self) -> None:
        busy_at = time.monotonic()
        while True:
            pause = self._look()
            with self._opening:
                busy_at = time.monotonic() if self._accounts else busy_at
                if pause is None or time.monotonic() - busy_at > _IDLE_SECONDS:
                    self._is_running = False
                    return
            time.sleep(pause)

    def _look(self) -> float | None:
        """Returns how long the next look can wait, or None once the runtime is closed."""
        with self._looking:
            with self._opening:
                accounts = list(self._accounts)
            self._follow_limits(accounts)
            levels, kills = self._levels(), kills_on_machine()
            short = [resource for resource, level in levels.items() if level.free < RESERVE[resource]]
            self._is_judging = bool(short) or kills != self._kills
            if kills != self._kills:
                self._judge_kills(accounts)
                self._kills = kills
            for resource, level in levels.items():
                self._follow(resource, level, accounts)
            for resource in short:
                self._judge_disk(resource, accounts)
            self._is_judging = False
        pause = min(level.free / _FASTEST_USE[resource] for resource, level in levels.items())
        return min(max(pause, _PAUSE_SECONDS[0]), _PAUSE_SECONDS[1]) if self.scratch.exists() else None

    def _levels(self) -> dict[Resource, Level]:
        return disk_levels(self.scratch) | {"memory": memory_level(self._limits)}

    def _follow_limits(self, accounts: list[Account]) -> None:
        limits = {limit for each in accounts for group in list(each.containers.values()) for limit in group.limited_by}
        if not limits <= self._limits:
            self._limits = limits | set(filter(Path.exists, self._limits))
            self._gauges["memory"] = _Gauge()

    def _follow(self, resource: Resource, level: Level, accounts: list[Account]) -> None:
        gauge, is_short = self._gauges[resource], level.free < RESERVE[resource]
        gauge.most_free, gauge.recent_free = max(gauge.most_free, level.free), max(gauge.recent_free, level.free)
        if not is_short and _has_recovered(resource, gauge.measured_at, level):
            gauge.shares = {}
        if not gauge.was_short and (is_short or level.free < gauge.recent_free / 2):
            gauge.recent_free = level.free
            with suppress(LlenvsError, TimeoutError):  # A rollout that was not measured is not the cause.
                shares = self._measure(resource, level, accounts)
                is_late = _has_recovered(resource, level.free, self._levels().get(resource, level))
                if not (is_late or (resource == "memory" and kills_on_machine() != self._kills)):
                    gauge.shares, gauge.measured_at = shares, level.free
        gauge.was_short = is_short

    def _measure(self, resource: Resource, level: Level, accounts: list[Account]) -> dict[Account, ResourceShare]:
        held: dict[Account, int] = {}
        if resource == "memory":
            held = {account: sum(map(procfs.memory_held, _pids(account))) for account in accounts}
            taken = dict.fromkeys(accounts, self._gauges[resource].most_free - level.free)
        else:
            usage = asyncio.run(asyncio.wait_for(self._runtime.disk_usage(), _MEASURING_SECONDS))
            sizes = {name: size if resource == "bytes" else inodes for name, (size, inodes) in usage.items()}
            for account in accounts:
                held[account] = sum(size for name, size in sizes.items() if name.startswith(tuple(account.names)))
                held[account] += sum(map(procfs.deleted_bytes, _pids(account))) if resource == "bytes" else 0
            falls = {account: account.disk_at_start.get(resource, level).free - level.free for account in accounts}
            taken = {account: max(fall, sum(sizes.values())) for account, fall in falls.items()}
        return {
            each: ResourceShare(held[each], taken[each], each.allowances[resource], level.capacity) for each in accounts
        }

    def _judge_disk(self, resource: Resource, accounts: list[Account]) -> None:
        for account in accounts:
            if (found := blame.for_shortage(self._share(resource, account))) == "policy":
                account.has_filled_disk = True
            else:
                account.suffered = account.suffered or (resource, found)

    def _judge_kills(self, accounts: list[Account]) -> None:
        for account in accounts:
            for group in filter(MemoryGroup.has_new_kills, list(account.containers.values())):
                found = blame.for_memory_kill(self._share("memory", account), at_own_limit=group.has_hit_own_limit())
                if found != "policy":
                    account.suffered = account.suffered or ("memory", found)

    def _share(self, resource: Resource, account: Account) -> ResourceShare:
        return self._gauges[resource].shares.get(account, ResourceShare(0, 0, 0, 0))


_monitors: dict[Path, Monitor] = {}


def monitor_of(runtime: Runtime) -> Monitor:
    scratch = runtime.scratch
    if monitor := _monitors.get(scratch):
        return monitor
    for closed in [folder for folder in list(_monitors) if not folder.exists()]:
        _monitors.pop(closed, None)
    return _monitors.setdefault(scratch, Monitor(runtime))


def _has_recovered(resource: Resource, before: int, now: Level) -> bool:
    """Whether what took the room has let go of it. The last of a node's memory comes and goes with the file cache."""
    return now.free > 2 * before + (now.capacity // 10 if resource == "memory" else RESERVE[resource])


def _pids(account: Account) -> list[int]:
    return [
        host_handle.pid for each in list(account.containers) if (host_handle := each.host_handle) and host_handle.pid
    ]
