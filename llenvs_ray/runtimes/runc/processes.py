"""The containers that a keeper has started with runc. It adopts their processes, and so learns how they end."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes import deadlines, oci, slirp
from llenvs_ray.runtimes.deadlines import StalledError
from llenvs_ray.runtimes.fifos import far_ends
from llenvs_ray.runtimes.overlay import archives, syscalls
from llenvs_ray.runtimes.overlay.cache import Cache
from llenvs_ray.runtimes.overlay.roots import Roots
from llenvs_ray.runtimes.runc import cgroups, command, dumps, held, orphans, patterns
from llenvs_ray.runtimes.runc.criu import Criu
from llenvs_ray.runtimes.sessions import SOCKETS

_LOCK_SECONDS, _MOST_STALLS = 10, 2
_SLIRP_OPTIONS = ("--mtu=65520", "--enable-sandbox", "--enable-seccomp", "--enable-ipv6")  # As Podman's.


@dataclass
class _Running:
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held through each call to runc, so that a container is never removed under one."""
    unwanted: threading.Event = field(default_factory=threading.Event)
    """Set when it is to be removed, so that no call makes the removal wait."""
    is_stopped: bool = False
    is_damaged: bool = False
    stalls: int = 0
    """How many of its dumps were given up."""
    tcp_close: bool = False
    pid: int = 0
    """Of its first process, which is reaped last: until then, no other can get the id."""
    flags: tuple[str, ...] = ()
    process: dict[str, Any] = field(default_factory=dict)
    slirp: subprocess.Popen[bytes] | None = None


class Containers:
    """Each public method but `close` is a request."""

    def __init__(self, session: str, roots: Roots, cache: Cache) -> None:
        self._session, self._roots, self._cache = session, roots, cache
        self._running: dict[str, _Running] = {}
        self._is_closed = False

    def learn(self, name: str, pattern: str, spec_file: str, podman_id: str) -> None:
        patterns.keep(Path(pattern), Path(spec_file), podman_id, self._home(name) / "upper")

    def start(
        self,
        name: str,
        pattern: str,
        argv: list[str],
        is_fresh: bool,
        network: bool,
        tcp_close: bool,
        memory: str | None,
        blobs: BlobStore | None,
    ) -> int:
        """Its root is mounted, and beside that is its network namespace, unless the pattern's will do."""
        syscalls.adopt_orphans()
        self._running[name], home = _Running(tcp_close=tcp_close), self._home(name)
        with self._held(name) as running:
            if is_fresh:
                patterns.add_files(Path(pattern), home / "root")
            namespace = home / "net" if (home / "net").exists() else None
            spec = patterns.make_bundle(Path(pattern), home, argv, namespace, is_fresh)
            running.process = spec["process"]
            running.flags = ("--systemd-cgroup",) * (":" in spec["linux"]["cgroupsPath"])
            running.slirp = slirp.connect(home / "net", *_SLIRP_OPTIONS) if network else None
            options = ("--detach", f"--bundle={home}", f"--pid-file={home}/pid")
            try:
                if memory and blobs:
                    unpack = partial(dumps.unpack, memory, blobs, home / "root")
                    dump = self._cache.hold(name, memory, unpack, blobs.folder / memory)
                    self._roots.lift(name, dump.held)
                    self._criu(name).restore(dump, options)
                else:
                    self._call(name, "run", *options)
            except StalledError:  # runc had no chance to clear up, and may have no record of the container.
                cgroups.remove(cgroups.of_spec(spec["linux"]["cgroupsPath"]))
                syscalls.unmount(command.state_folder(self._session) / name / "criu-root")
                raise
            running.pid = int((home / "pid").read_text())
            return running.pid

    def execute(self, name: str, argv: list[str], streams: str) -> None:
        """As root. `streams` is a folder with the FIFOs 0, 1 and 2."""
        with self._held(name) as running, ExitStack() as stack:
            home, bounding = self._home(name), running.process["capabilities"]["bounding"]
            capabilities = dict.fromkeys(("bounding", "effective", "permitted"), bounding)
            own = {"args": argv, "cwd": "/", "user": {"uid": 0, "gid": 0}, "capabilities": capabilities}
            (home / "exec.json").write_text(json.dumps(running.process | own))
            options = ("--detach", f"--process={home}/exec.json", f"--pid-file={home}/pid")
            self._call(name, "exec", *options, **far_ends(streams, stack))
            orphans.reap_in_time(int((home / "pid").read_text()))

    def capture(self, name: str, blobs: BlobStore, idle: bool, freeze: bool, dump_options: list[str] | None) -> object:
        """Its survey, its layers and its dump, which come from one instant."""
        dump = self._home(name) / "dump" / "root"
        with self._held(name) as running, ExitStack() as later:
            later.callback(shutil.rmtree, dump.parent, ignore_errors=True)
            with ExitStack() as frozen:
                if freeze:
                    frozen.callback(cgroups.thaw, command.cgroup_paths(self._session, name))
                if dump_options is not None:
                    self._dump(name, dump, dump_options)
                elif freeze:
                    self._call(name, "pause")
                digest_files = self._roots.digest_files(name, None if idle else running.pid)
                layers = self._roots.capture(name, blobs)
            return digest_files, layers, None if dump_options is None else archives.pack_folder(dump, {}, blobs)

    def status(self, name: str) -> str:
        with suppress(RuntimeCallError), self._held(name) as running:
            if running.is_damaged:
                return "lost"
            if not (ending := os.waitid(os.P_PID, running.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                return "running"
            # Nothing inside a container can send its first process SIGKILL, except by using up the memory.
            is_killed = ending.si_code == os.CLD_KILLED and ending.si_status == signal.SIGKILL
            return "lost" if is_killed and not self._ran_out_of_memory(name) else "exited"
        return "lost"

    def hurry(self, name: str) -> None:
        """Cut short the calls that are made for it, because it is about to be removed."""
        if running := self._running.get(name):
            running.unwanted.set()

    def stop(self, name: str) -> None:
        """Ends its processes. What runc keeps of it goes with its root."""
        if not (running := self._running.get(name)):
            return
        running.unwanted.set()
        with ExitStack() as locked:
            if running.lock.acquire(timeout=_LOCK_SECONDS):
                locked.callback(running.lock.release)
            else:  # The holder is reading its files, which can take long, and may have it frozen.
                cgroups.thaw(command.cgroup_paths(self._session, name))
            if running.is_stopped:
                return
            running.is_stopped = True
            if running.pid:
                orphans.end_container(running.pid)
            if running.slirp:
                running.slirp.kill()
                running.slirp.communicate()
            del self._running[name]

    def close(self) -> None:
        self._is_closed = True
        for name in list(self._running):
            self.hurry(name)
        for name in list(self._running):
            self.stop(name)

    @contextmanager
    def _held(self, name: str) -> Iterator[_Running]:
        running = self._running.get(name) or _Running(is_stopped=True)
        with running.lock, deadlines.until(running.unwanted):
            if running.is_stopped or self._is_closed:
                raise RuntimeCallError("The container was removed.")
            yield running

    def _home(self, name: str) -> Path:
        """runc takes no comma in a namespace's path, and this way to the container's folder has none."""
        return SOCKETS / self._session / "scratch" / "containers" / name

    def _call(self, name: str, action: str, *options: str, **streams: Any) -> None:
        program = command.runc(self._session, *self._running[name].flags)
        oci.call(program, action, [*options, name], SOCKETS / self._session, **streams)

    def _criu(self, name: str) -> Criu:
        return Criu(self._session, name, self._home(name), self._running[name].flags)

    def _dump(self, name: str, folder: Path, options: list[str]) -> None:
        running, criu = self._running[name], self._criu(name)
        if running.stalls >= _MOST_STALLS:
            raise RuntimeCallError(f"CRIU stalled {running.stalls} times on this container, and is not tried again")
        try:
            criu.dump(folder, options, tcp_close=running.tcp_close)
        except StalledError:
            running.stalls += 1
            if criu.was_inside():  # Its network may be locked and its processes damaged, so it counts as lost.
                os.kill(running.pid, signal.SIGKILL)
                running.is_damaged = True
            raise
        pids = Path(f"/proc/{running.pid}/root/proc").glob("[0-9]*")
        if why := held.why_no_copy(pids, (self._home(name) / "upper").resolve()):
            raise RuntimeCallError(why)

    def _ran_out_of_memory(self, name: str) -> bool:
        with suppress(OSError, KeyError):
            paths = command.state(self._session, name)["cgroup_paths"]
            folder, file = ("memory", "memory.oom_control") if "memory" in paths else ("", "memory.events")  # v1, v2
            return bool(re.search(r"^oom_kill [1-9]", Path(paths[folder], file).read_text(), re.MULTILINE))
        return False
