"""Starts processes in a running container as its runtime would, but in the helper's mount namespace."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from llenvs_ray.runtimes.isolation.settings import IsolationSettings
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.linux.confinement import REPORT, become_user, confine, find_user, run_program, write_own
from llenvs_ray.runtimes.linux.namespaces import ContainerNamespaces, join_cgroups

_MARKERS = (11, 35, 28)
"""NET_BROADCAST, WAKE_ALARM and LEASE. The first one that the container lacks marks the verifier's processes."""
_SET_BY_THE_SHELL = ("HOME", "PWD", "OLDPWD", "SHLVL")
_KILL_ROUNDS = 500


class ProcessSpawner:
    def __init__(self, settings: IsolationSettings) -> None:
        """Create this before the helper enters the container, because it opens files of the node."""
        self._settings, self._node_proc = settings, os.open("/proc", os.O_DIRECTORY)
        self._container = ContainerNamespaces(settings.pid, self._node_proc)
        self._cgroups = self._container.open_cgroups()
        self._container.join("user", "pid")  # Only children are in it, so the container never sees the helper.
        kernel.refuse_tracing()
        self._allowed, self._held = settings.confinement.capabilities, kernel.permitted_capabilities()
        if not (spare := [number for number in _MARKERS if (self._held & ~self._allowed) >> number & 1]):
            raise OSError("the container has every capability that could set the verifier apart")
        self._marker = 1 << spare[0]

    def enter_container(self) -> None:
        """Move the helper itself to the container's mount namespace and root."""
        self._container.enter_root()

    @contextmanager
    def as_container_root(self) -> Iterator[None]:
        """Drop to the container's capabilities, so that its links lead nowhere that its own root user could not go."""
        kernel.set_capabilities(self._allowed & self._held, self._held)
        try:
            yield
        finally:
            kernel.set_capabilities(self._held, self._held)

    def start(self, argv: list[str], user: str, cwd: str, env: dict[str, str], output: int) -> int:
        """Start a process and return its id. If it cannot start, it says why on `output` and exits with status 126."""
        if pid := os.fork():
            return pid
        try:
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.dup2(output, REPORT, inheritable=False)
            self._confine()
            self._become(argv, user, cwd, env)
        except BaseException as error:
            os.write(2, f"{argv[0]} cannot be started: {error}\n".encode(errors="replace"))
        finally:
            os._exit(126)

    def end_processes(self) -> bool:
        """Kill every process in the helper's mount namespace. Return False if some do not end."""
        own = os.stat("self/ns/mnt", dir_fd=self._node_proc)
        for _ in range(_KILL_ROUNDS):
            if not sum(self._kill_if_in(own, pid) for pid in os.listdir("/proc") if pid.isdigit()):
                return True
            time.sleep(0.01)
        return False

    def _kill_if_in(self, namespace: os.stat_result, pid: str) -> bool:
        with suppress(OSError):
            process = os.open(f"/proc/{pid}", os.O_DIRECTORY)
            try:
                is_helper = os.path.samestat(os.fstat(process), os.stat("self", dir_fd=self._node_proc))
                if not is_helper and os.path.samestat(os.stat("ns/mnt", dir_fd=process), namespace):
                    kernel.send_signal(process, signal.SIGKILL)
                    return True
            finally:
                os.close(process)
        return False

    def _confine(self) -> None:
        os.setsid()
        join_cgroups(self._cgroups)
        self._container.join("ipc", "uts", "net", "cgroup", "time")
        with suppress(PermissionError):  # The process already has a higher score.
            write_own(self._node_proc, "oom_score_adj", str(self._settings.oom_score))
        signal.set_wakeup_fd(-1)
        confine(self._settings.confinement, self._node_proc, self._marker)

    def _become(self, argv: list[str], user: str, cwd: str, env: dict[str, str]) -> NoReturn:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        found = find_user(user)
        with suppress(OSError):
            os.chdir(cwd)
        become_user(found, ambient=self._marker)
        inherited = self._settings.confinement.env.items()
        run_program(argv, {"HOME": found.home} | {k: v for k, v in inherited if k not in _SET_BY_THE_SHELL} | env)
