"""The Apptainer containers of a session. This runs in the keeper."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes import slirp
from llenvs_ray.runtimes.apptainer import checkpoints, sif
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS, StalledError, watched
from llenvs_ray.runtimes.defaults import CAPABILITIES
from llenvs_ray.runtimes.fifos import far_ends
from llenvs_ray.runtimes.overlay.roots import HOSTNAME
from llenvs_ray.runtimes.programs import ENV

_ENDING_SECONDS = 5
_DROPPED = (
    "DAC_READ_SEARCH,LINUX_IMMUTABLE,NET_BROADCAST,NET_ADMIN,NET_RAW,IPC_LOCK,IPC_OWNER,SYS_MODULE,SYS_RAWIO,SYS_PTRACE,"
    "SYS_PACCT,SYS_ADMIN,SYS_BOOT,SYS_NICE,SYS_RESOURCE,SYS_TIME,SYS_TTY_CONFIG,MKNOD,LEASE,AUDIT_WRITE,AUDIT_CONTROL,"
    "MAC_OVERRIDE,MAC_ADMIN,SYSLOG,WAKE_ALARM,BLOCK_SUSPEND,AUDIT_READ,PERFMON,BPF,CHECKPOINT_RESTORE"
)
_ISOLATION = (
    *("--writable", "--contain", "--ipc", "--cleanenv", "--no-init", "--no-home", "--pwd=/", f"--hostname={HOSTNAME}"),
    # Not `bind-paths`: Apptainer 1.1 lacks it, and 1.5 would leave out resolv.conf too. `--contain` skips the site's.
    "--no-mount=tmp,home,cwd,hostfs,sys,/etc/hosts,/etc/localtime",
    *(f"--bind={sif.CPUS}:{sif.CPUS}:ro", f"--drop-caps={_DROPPED}"),
)
_NETWORKS = {
    "none": ("--net", "--network=none"),
    "private": ("--net", "--network=none", f"--dns={slirp.RESOLVER}"),
    "host": (),
}


def entering(pid: int, home: Path, argv: Sequence[str]) -> list[str]:
    script = str(Path(__file__).with_name("enter.py"))
    return [sys.executable, "-I", "-S", script, str(pid), f"{home}/enter.json", *argv]


def end_processes(name: str) -> None:
    """Those whose root is that of a container with such a name. Some may fork meanwhile."""
    ended: set[str] = set()
    while found := {pid for pid in os.listdir("/proc") if pid.isdigit() and _is_in(pid, name)} - ended:
        for pid in found:
            with suppress(OSError):
                os.kill(int(pid), signal.SIGKILL)
        ended |= found


def _is_in(pid: str, name: str) -> bool:
    with suppress(OSError):
        mounts = Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines()
        return any(f"containers/{name}".encode() in line and line.split(b" ")[4] == b"/" for line in mounts)
    return False


@dataclass
class _Running:
    apptainer: subprocess.Popen[bytes]
    own_pids: bool
    pid: int = 0
    entered: list[subprocess.Popen[bytes]] = field(default_factory=list)
    network: subprocess.Popen[bytes] | None = None


class Launches:
    """Each public method is a request."""

    def __init__(self) -> None:
        self._running: dict[str, _Running] = {}

    def start(self, name: str, argv: list[str], env: dict[str, str], network: str, own_pids: bool) -> int:
        """`argv` runs `first.sh`, on a root that is in place. Returns the first process's id."""
        home = Path("containers", name).absolute()
        settings = {"env": {"HOME": "/root"} | env, "capabilities": list(CAPABILITIES.values())}
        (home / "enter.json").write_text(json.dumps(settings))
        variables = [f"{key}={value}" for key, value in env.items()]
        (home / "config.json").write_text(json.dumps({"process": {"env": variables}}))  # For the verifier.
        options = [*_ISOLATION, *_NETWORKS[network], *["--pid"] * own_pids]
        # A user's APPTAINER_BIND, or a site's module, must not bring the host's files in.
        own = {key: value for key, value in ENV.items() if not key.startswith(("APPTAINER", "SINGULARITY"))}
        with (home / "log").open("w+", errors="replace") as log:
            process = subprocess.Popen(
                ["apptainer", "exec", *options, str(home / "root"), *argv],
                env=own | sif.private_folders(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
            self._running[name] = running = _Running(process, own_pids)
            assert process.stdin and process.stdout
            with process.stdin, process.stdout, watched(process, "Apptainer", 2 * SHORT_SECONDS):
                if b"ready\n" not in iter(process.stdout.readline, b""):
                    log.seek(0)
                    raise RuntimeCallError(f"Apptainer: {log.read().strip()[-600:]}")
                tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
                running.pid = next(int(pid) for file in tasks for pid in file.read_text().split() if _is_in(pid, name))
                if network == "private":
                    running.network = slirp.connect(Path(f"/proc/{running.pid}/ns/net"))
                process.stdin.write(b"".join(os.fsencode(f"{variable}\0") for variable in variables))
        return running.pid

    def execute(self, name: str, argv: list[str], streams: str) -> None:
        if self.status(name) != "running":
            raise RuntimeCallError("The container's first process is gone.")
        running = self._running[name]
        with ExitStack() as stack:
            command = entering(running.pid, Path("containers", name), argv)
            running.entered.append(subprocess.Popen(command, env=ENV, **far_ends(streams, stack)))

    def status(self, name: str) -> str:
        status = self._running[name].apptainer.poll() if name in self._running else -signal.SIGKILL
        return "running" if status is None else "lost" if status in (-signal.SIGKILL, 137) else "exited"

    def stop(self, name: str) -> None:
        if not (running := self._running.pop(name, None)):
            return
        if running.own_pids and running.pid and running.apptainer.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(running.pid, signal.SIGKILL)
        else:
            running.apptainer.kill()
            end_processes(name)
        if running.network:
            running.network.kill()
            running.network.communicate()
        for process in (*running.entered, running.apptainer):
            with suppress(StalledError), watched(process, "Apptainer", _ENDING_SECONDS):
                process.wait()

    def pull(self, address: str, target: str) -> dict[str, object]:
        sif.build_sif(address, Path(target))
        return sif.read_config(Path(target))

    def export(self, name: str, archive: str) -> None:
        checkpoints.export(Path("containers", name, "root"), Path(archive))

    def replace_files(self, name: str, archive: str) -> None:
        """Stops the container, but only once the archive has proved good."""
        with checkpoints.unpacked(Path(archive), Path("containers", name)) as files:
            self.stop(name)
            checkpoints.replace(Path("containers", name, "root"), files)
