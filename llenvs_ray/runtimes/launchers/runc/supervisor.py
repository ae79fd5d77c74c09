"""The daemon's side of the runc launcher. The daemon adopts a container's processes, and so learns how they end."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from llenvs_ray.core.blame import ContainerStatus
from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import DumpRefusedError
from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.base import Capture, HostHandle, NamespaceTarget
from llenvs_ray.runtimes.daemon.supervisor import Launched, Supervisor
from llenvs_ray.runtimes.deadlines import StalledError
from llenvs_ray.runtimes.fifos import open_process_ends
from llenvs_ray.runtimes.launchers import oci, slirp, spec_templates
from llenvs_ray.runtimes.launchers.runc import cgroups, command, dumps, open_files, orphans
from llenvs_ray.runtimes.launchers.runc.criu import Criu
from llenvs_ray.runtimes.podman.limits import has_hit_limits
from llenvs_ray.runtimes.rootfs import archives
from llenvs_ray.runtimes.sessions import SOCKETS

_MOST_STALLS = 2
_SLIRP_OPTIONS = ("--mtu=65520", "--enable-sandbox", "--enable-seccomp", "--enable-ipv6")  # Podman uses the same.


@dataclass(frozen=True)
class RuncOptions:
    template: Path
    argv: Sequence[str]
    is_copy: bool
    private_network: bool
    limited: Sequence[str]
    """The cgroup controllers that limit the container."""
    dump_flags: Sequence[str]
    tcp_close: bool
    memory: str | None
    """The name of a dump in `blobs`, to restore in place of running `argv`."""
    blobs: BlobStore | None


class RuncSupervisor(Supervisor[RuncOptions]):
    _pid = 0
    """The first process. It is reaped last, so that no other process can get its id until then."""
    _global_flags: tuple[str, ...] = ()
    _process_spec: dict[str, Any]
    _slirp: subprocess.Popen[bytes] | None = None
    _stalled_dumps = 0
    _is_damaged = False

    def start(self) -> Launched:
        syscalls.adopt_orphans()
        options, folder, session = self.options, self.folder, self.daemon.session
        if not options.is_copy:
            spec_templates.add_files(options.template, folder / "root")
        namespace = folder / "net" if (folder / "net").exists() else None
        spec = spec_templates.make_bundle(options.template, folder, options.argv, namespace, is_copy=options.is_copy)
        self._process_spec = spec["process"]
        self._global_flags = ("--systemd-cgroup",) * (":" in spec["linux"]["cgroupsPath"])
        self._slirp = slirp.connect(folder / "net", *_SLIRP_OPTIONS) if options.private_network else None
        try:
            self._run_or_restore()
        except StalledError:  # runc had no chance to clean up, and may have no record of the container.
            cgroups.remove(cgroups.of_spec(spec["linux"]["cgroupsPath"]))
            syscalls.unmount(command.state_folder(session) / self.name / "criu-root")
            raise
        self._pid = int((folder / "pid").read_text())
        exec_command = [*self.daemon.namespace_prefix, *command.runc(session, "exec", "--user=0:0", "--cwd=/")]
        return Launched(
            HostHandle(self.name, self._pid),
            NamespaceTarget(session, self.name, self._pid, str(folder / spec_templates.SPEC)),
            terminal=[*exec_command, self.name],
            terminal_with_tty=[*exec_command, "--tty", self.name],
        )

    def execute(self, argv: Sequence[str], streams: str) -> None:
        folder, bounding = self.folder, self._process_spec["capabilities"]["bounding"]
        capabilities = dict.fromkeys(("bounding", "effective", "permitted"), bounding)
        own = {"args": argv, "cwd": "/", "user": {"uid": 0, "gid": 0}, "capabilities": capabilities}
        (folder / "exec.json").write_text(json.dumps(self._process_spec | own))
        with ExitStack() as stack:
            flags = ("--detach", f"--process={folder}/exec.json", f"--pid-file={folder}/pid")
            self._runc("exec", *flags, **open_process_ends(streams, stack))
            orphans.reap_in_background(int((folder / "pid").read_text()))

    def capture(self, blobs: BlobStore, memory: bool, idle: bool) -> Capture:
        """The container stays frozen until its files are stored, so that files and memory come from one instant."""
        # An ordinary user has no freezer, and takes no dump that the files would have to match.
        freeze = not self.daemon.settings.rootless and (memory or not idle)
        dump = self.folder / "dump" / "root"
        with ExitStack() as later:
            with ExitStack() as frozen:
                if freeze:
                    frozen.callback(cgroups.thaw, command.cgroup_paths(self.daemon.session, self.name))
                if memory:
                    later.callback(shutil.rmtree, dump.parent, ignore_errors=True)
                    self._dump(dump)
                elif freeze:
                    self._runc("pause")
                files = self.daemon.capture_files(self.name, blobs, None if idle else self._pid)
            return replace(files, memory=archives.pack_folder(dump, {}, blobs)) if memory else files

    def status(self) -> ContainerStatus:
        if self._is_damaged:
            return "lost"
        if not (ending := os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            return "broken" if has_hit_limits(self._pid, self.options.limited) else "running"
        # Nothing inside a container can send its first process SIGKILL, except by using up the memory.
        is_killed = ending.si_code == os.CLD_KILLED and ending.si_status == signal.SIGKILL
        return "lost" if is_killed and not self._ran_out_of_memory() else "exited"

    def stop(self) -> None:
        if self._pid:
            orphans.end_container(self._pid)
        if self._slirp:
            self._slirp.kill()
            self._slirp.communicate()

    def unblock(self) -> None:
        cgroups.thaw(command.cgroup_paths(self.daemon.session, self.name))

    def delete(self) -> None:
        command.delete(self.daemon.session, self.name)

    @staticmethod
    def kill_leftovers(session: str) -> None:
        command.end_calls(session)

    @staticmethod
    def delete_leftovers(session: str) -> None:
        command.delete_all(session)

    def _run_or_restore(self) -> None:
        flags = ("--detach", f"--bundle={self.folder}", f"--pid-file={self.folder}/pid")
        if (memory := self.options.memory) and (blobs := self.options.blobs):
            unpack = partial(dumps.unpack, memory, blobs, self.folder / "root")
            dump = self.daemon.cache.hold(self.name, memory, unpack, blobs.folder / memory)
            self.daemon.roots[self.name].copy_up_open_files(dump.open_paths)
            self._criu().restore(dump, flags)
        else:
            self._runc("run", *flags)

    def _runc(self, action: str, *flags: str, **streams: Any) -> None:
        program = command.runc(self.daemon.session, *self._global_flags)
        oci.call(program, action, [*flags, self.name], SOCKETS / self.daemon.session, **streams)

    def _criu(self) -> Criu:
        return Criu(self.daemon.session, self.name, self.folder, self._global_flags)

    def _dump(self, folder: Path) -> None:
        if self._stalled_dumps >= _MOST_STALLS:
            raise DumpRefusedError(
                f"CRIU stalled {self._stalled_dumps} times on this container, and is not tried again"
            )
        criu = self._criu()
        try:
            criu.dump(folder, self.options.dump_flags, tcp_close=self.options.tcp_close)
        except StalledError as error:
            self._stalled_dumps += 1
            if criu.left_container_altered():  # The network may be locked and the processes damaged.
                os.kill(self._pid, signal.SIGKILL)
                self._is_damaged = True
                raise
            raise DumpRefusedError(str(error)) from error
        processes = Path(f"/proc/{self._pid}/root/proc").glob("[0-9]*")
        if why := open_files.why_no_copy(processes, (self.folder / "upper").resolve()):
            raise DumpRefusedError(why)

    def _ran_out_of_memory(self) -> bool:
        with suppress(OSError, KeyError):
            paths = command.state(self.daemon.session, self.name)["cgroup_paths"]
            is_v1 = "memory" in paths
            counters = Path(paths["memory"], "memory.oom_control") if is_v1 else Path(paths[""], "memory.events")
            return bool(re.search(r"^oom_kill [1-9]", counters.read_text(), re.MULTILINE))
        return False
