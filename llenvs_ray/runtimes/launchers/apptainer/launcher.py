"""The Apptainer launcher, and its supervisor in the node daemon."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llenvs_ray.core.blame import ContainerStatus
from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import MachineError, RuntimeCallError, SnapshotError
from llenvs_ray.core.files import script_text
from llenvs_ray.runtimes.base import (
    Capture,
    Container,
    ContainerSpec,
    HostHandle,
    NamespaceTarget,
    Origin,
    users_script,
)
from llenvs_ray.runtimes.daemon.client import DaemonClient
from llenvs_ray.runtimes.daemon.node_daemon import RootSpec
from llenvs_ray.runtimes.daemon.supervisor import Launched, Supervisor
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS, StalledError, watched
from llenvs_ray.runtimes.fifos import open_process_ends
from llenvs_ray.runtimes.images import sif_files
from llenvs_ray.runtimes.launchers import slirp
from llenvs_ray.runtimes.launchers.base import check_network, refuse_services
from llenvs_ray.runtimes.launchers.container import DaemonContainer
from llenvs_ray.runtimes.launchers.defaults import CAPABILITIES, DEFAULT_PATH
from llenvs_ray.runtimes.programs import ENV
from llenvs_ray.runtimes.rootfs.root import CONTAINERS, HOSTNAME

NO_MEMORY = "Apptainer has snapshots of files only"
_ENDING_SECONDS = 5
_DROPPED_CAPABILITIES = (
    "DAC_READ_SEARCH,LINUX_IMMUTABLE,NET_BROADCAST,NET_ADMIN,NET_RAW,IPC_LOCK,IPC_OWNER,SYS_MODULE,SYS_RAWIO,SYS_PTRACE,"
    "SYS_PACCT,SYS_ADMIN,SYS_BOOT,SYS_NICE,SYS_RESOURCE,SYS_TIME,SYS_TTY_CONFIG,MKNOD,LEASE,AUDIT_WRITE,AUDIT_CONTROL,"
    "MAC_OVERRIDE,MAC_ADMIN,SYSLOG,WAKE_ALARM,BLOCK_SUSPEND,AUDIT_READ,PERFMON,BPF,CHECKPOINT_RESTORE"
)
_ISOLATION_FLAGS = (
    *("--writable", "--contain", "--ipc", "--cleanenv", "--no-init", "--no-home", "--pwd=/", f"--hostname={HOSTNAME}"),
    # `bind-paths` is not in this list, because Apptainer 1.1 lacks it and 1.5 would leave out resolv.conf too.
    # `--contain` already skips the site's bind paths.
    "--no-mount=tmp,home,cwd,hostfs,sys,/etc/hosts,/etc/localtime",
    *(f"--bind={sif_files.CPUS}:{sif_files.CPUS}:ro", f"--drop-caps={_DROPPED_CAPABILITIES}"),
)
_NETWORK_FLAGS = {
    "none": ("--net", "--network=none"),
    "private": ("--net", "--network=none", f"--dns={slirp.RESOLVER}"),
    "host": (),
}


class ApptainerLauncher:
    def check(self, daemon: DaemonClient) -> None:
        if why := daemon.why_no_layers:
            raise MachineError(f"`rootfs_mode` {daemon.settings.rootfs_mode} cannot work here: {why}. Try `sandbox`.")

    def why_no_layers(self) -> None:
        return None

    def why_no_memory(self) -> str:
        return NO_MEMORY

    async def start(self, daemon: DaemonClient, spec: ContainerSpec, origin: Origin | None) -> Container:
        refuse_services(spec, "Apptainer")
        check_network(spec)
        capture, blobs = origin or (Capture(()), None)
        options = ApptainerOptions(
            argv=spec.command,
            user=spec.image.user or "0",
            # A copy starts in /, because a start creates its working directory, which a command may have removed.
            workdir="/" if origin else spec.image.workdir,
            env={"PATH": DEFAULT_PATH, "TERM": "xterm", "HOSTNAME": HOSTNAME} | spec.image.env | spec.env,
            network="host" if spec.host_network else "private" if spec.network else "none",
            own_pids=spec.own_pids,
        )
        container, root = DaemonContainer(daemon, spec.image), RootSpec(spec.image.id, capture.layers, blobs)
        await container.launch(ApptainerSupervisor, options, root, is_copy=bool(origin))
        return container


@dataclass(frozen=True)
class ApptainerOptions:
    argv: Sequence[str]
    user: str
    workdir: str
    env: dict[str, str]
    network: Literal["none", "private", "host"]
    own_pids: bool


class ApptainerSupervisor(Supervisor[ApptainerOptions]):
    """A stopped container can be started again on the same root filesystem, which checkpoint files make use of."""

    _pid = 0
    _apptainer: subprocess.Popen[bytes] | None = None
    _slirp: subprocess.Popen[bytes] | None = None
    _entered: Sequence[subprocess.Popen[bytes]] = ()

    def start(self) -> Launched:
        options, folder = self.options, self.folder
        settings = {"env": {"HOME": "/root"} | options.env, "capabilities": list(CAPABILITIES.values())}
        (folder / "enter.json").write_text(json.dumps(settings))
        variables = [f"{key}={value}" for key, value in options.env.items()]
        # The verifier's isolation reads the container's variables from an OCI spec.
        (folder / "config.json").write_text(json.dumps({"process": {"env": variables}}))
        # A user's APPTAINER_BIND, or a site's module, must not bring the host's files in.
        env = {key: value for key, value in ENV.items() if not key.startswith(("APPTAINER", "SINGULARITY"))}
        with (folder / "log").open("w+", errors="replace") as log:
            self._apptainer = process = subprocess.Popen(
                self._start_command(),
                env=env | sif_files.private_folders(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            with process.stdin, process.stdout, watched(process, "Apptainer", 2 * SHORT_SECONDS):
                if b"ready\n" not in iter(process.stdout.readline, b""):
                    log.seek(0)
                    raise RuntimeCallError(f"Apptainer: {log.read().strip()[-600:]}")
                files = Path(f"/proc/{process.pid}/task").glob("*/children")
                children = (pid for file in files for pid in file.read_text().split())
                self._pid = next(int(pid) for pid in children if _runs_in(pid, self.name))
                if options.network == "private":
                    self._slirp = slirp.connect(Path(f"/proc/{self._pid}/ns/net"))
                process.stdin.write(b"".join(os.fsencode(f"{variable}\0") for variable in variables))
        return Launched(
            HostHandle(self.name, self._pid if options.own_pids else 0),
            NamespaceTarget(self.daemon.session, self.name, self._pid, str(folder / "config.json")),
            self._enter_command(),
        )

    def execute(self, argv: Sequence[str], streams: str) -> None:
        if self.status() != "running":
            raise RuntimeCallError("The container's first process is gone.")
        with ExitStack() as stack:
            process = subprocess.Popen([*self._enter_command(), *argv], env=ENV, **open_process_ends(streams, stack))
        self._entered = [*(earlier for earlier in self._entered if earlier.poll() is None), process]

    def capture(self, blobs: BlobStore, memory: bool, idle: bool) -> Capture:
        if memory:
            raise SnapshotError(NO_MEMORY)
        return self.daemon.capture_files(self.name, blobs, None if idle else self._pid)

    def status(self) -> ContainerStatus:
        status = self._apptainer.poll() if self._apptainer else -signal.SIGKILL
        return "running" if status is None else "lost" if status in (-signal.SIGKILL, 137) else "exited"

    def stop(self) -> None:
        if not (apptainer := self._apptainer):
            return
        if self.options.own_pids and self._pid and apptainer.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        else:
            apptainer.kill()
            _kill_containers(self.name)
        if self._slirp:
            self._slirp.kill()
            self._slirp.communicate()
        for process in (*self._entered, apptainer):
            with suppress(StalledError), watched(process, "Apptainer", _ENDING_SECONDS):
                process.wait()
        self._pid, self._apptainer, self._slirp, self._entered = 0, None, None, ()

    @staticmethod
    def kill_leftovers(session: str) -> None:
        _kill_containers(session)

    def _start_command(self) -> list[str]:
        options, init = self.options, users_script() + script_text(__package__, "init.sh")
        flags = [*_ISOLATION_FLAGS, *_NETWORK_FLAGS[options.network], *["--pid"] * options.own_pids]
        argv = ["bash", "-c", init, "init", options.user, options.workdir, *options.argv]
        return ["apptainer", "exec", *flags, str((CONTAINERS / self.name / "root").absolute()), *argv]

    def _enter_command(self) -> list[str]:
        script = str(Path(__file__).with_name("enter.py"))
        return [sys.executable, "-I", "-S", script, str(self._pid), f"{self.folder}/enter.json"]


def _kill_containers(name_prefix: str) -> None:
    """Kill the processes of all containers whose names start so. This repeats, because some may fork meanwhile."""
    killed: set[str] = set()
    while found := {pid for pid in os.listdir("/proc") if pid.isdigit() and _runs_in(pid, name_prefix)} - killed:
        for pid in found:
            with suppress(OSError):
                os.kill(int(pid), signal.SIGKILL)
        killed |= found


def _runs_in(pid: str, name_prefix: str) -> bool:
    """Return whether the process's root directory is that of a container whose name starts so."""
    with suppress(OSError):
        mounts = Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines()
        return any(f"containers/{name_prefix}".encode() in line and line.split(b" ")[4] == b"/" for line in mounts)
    return False
