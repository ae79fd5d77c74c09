"""`llenvs-ray node`: one Ray node, sized to this process's allocation, for as long as the command runs.

The nodes of a cluster meet in a shared folder, where the head leaves its address and a token.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from llenvs_ray.actors import cluster
from llenvs_ray.core.allocation import Resources
from llenvs_ray.core.errors import JobError, MachineError
from llenvs_ray.core.files import publish, staged
from llenvs_ray.core.locks import sole_owner
from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.deadlines import STALL_SECONDS
from llenvs_ray.runtimes.sessions import SOCKETS, new_session

_STOP_SECONDS = 2
"""Long enough for a node to tell the head that it leaves. Ray would then wait half a minute for its own agents."""
_HEAD_SECONDS = 4 * STALL_SECONDS
_NOT_INHERITED = ("RAY_AUTH_TOKEN", "RAY_ADDRESS", "ROCR_VISIBLE_DEVICES", *cluster.LOOPBACK_ONLY)
"""Slurm sets ROCR_VISIBLE_DEVICES for AMD's GPUs, and Ray refuses to start with it."""
_NO_IDLE_WORKERS = {"RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"}
"""Ray would start a Python for each CPU, all at once and from the shared filesystem."""
_ANY_PORT = ("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0")
"""Free ports let a node share its machine with another user's Ray."""


def serve(
    folder: Path,
    resources: Resources,
    name: str,
    *,
    head: bool,
    ip: str | None,
    metrics_port: int | None,
    say: Callable[[str], None],
) -> None:
    """Run the node until SIGTERM or Ctrl-C."""
    options = [
        f"--num-cpus={resources.cpus:g}",
        "--num-gpus=0",
        f"--memory={round(resources.memory_mb * 2**20)}",
        *_ANY_PORT,
    ]
    options += [f"--object-store-memory={cluster.OBJECT_STORE_BYTES}", f"--node-name={name}", "--disable-usage-stats"]
    options += [f"--metrics-export-port={metrics_port}"] if metrics_port else []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if head:
            address = _create_cluster_folder(folder, ip, stack)
            if not ip and cluster.is_loopback(address):
                say("This machine's name gives a loopback address. For nodes on other machines, give it an --ip.")
            ip, port = address.split(":")
            options += ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
        else:
            options.append(f"--address={(address := cluster.await_head(folder))}")
        options += [f"--node-ip-address={ip}"] if ip else []
        (home := SOCKETS / new_session()).mkdir(0o700)
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        env = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(folder / cluster.TOKEN), "RAY_TMPDIR": str(home)}
        env |= cluster.private_home(home) | _NO_IDLE_WORKERS | cluster.NO_USAGE_REPORTS | cluster.NO_MEMORY_MONITOR
        log = stack.enter_context((home / "log").open("w+", errors="replace"))
        changes = ",".join(["loopback"] * cluster.is_loopback(address) + ["lean"] * (not metrics_port))
        command = [sys.executable, "-P", "-m", "llenvs_ray.actors.ray_start", changes]
        command += ["start", "--block", f"--temp-dir={home}/ray"]
        ray = subprocess.Popen(
            [*command, *options],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
            preexec_fn=syscalls.die_with_parent,
        )
        stack.callback(_stop, ray)
        size = f"{resources.cpus:g} CPUs and {resources.memory_mb / 1024:.1f} GiB"
        say(f"Node {name}: {size}, for the cluster at {address}.")
        heard = time.monotonic()
        while ray.poll() is None:
            time.sleep(1)
            if not cluster.why_unreachable(address):
                heard = time.monotonic()
            elif time.monotonic() - heard > _HEAD_SECONDS:
                raise MachineError(f"The head at {address} is gone.")
        log.seek(0)
        raise MachineError(f"Ray ended on node {name}: {log.read().strip()[-800:]}")


def _create_cluster_folder(folder: Path, ip: str | None, stack: ExitStack) -> str:
    """Lay out a new cluster's folder, and return its address."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        stack.enter_context(sole_owner(folder))
        ip = socket.gethostbyname(ip or socket.gethostname())
        ip = "127.0.0.1" if cluster.is_loopback(ip) else ip
        with socket.create_server((ip, 0)) as free:
            address = f"{ip}:{free.getsockname()[1]}"
        for name, content in ((cluster.TOKEN, secrets.token_hex(32)), (cluster.ADDRESS, address)):
            with staged(folder) as file:
                file.touch(0o600)
                file.write_text(content)
                publish(file, folder / name)
            stack.callback((folder / name).unlink, missing_ok=True)
    except BlockingIOError:
        raise JobError(f"The cluster of {folder} has a head already. Leave out `--head` to join it.") from None
    except OSError as error:
        raise JobError(f"Cannot start a head with {folder} and {ip or 'the host name'}: {error.strerror}.") from None
    return address


def _stop(ray: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    ray.terminate()
    with suppress(subprocess.TimeoutExpired):
        ray.wait(_STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(ray.pid, signal.SIGKILL)
    ray.wait()
