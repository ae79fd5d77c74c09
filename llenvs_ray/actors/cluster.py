"""Starting or joining Ray. An embedded Ray listens on loopback, wants a token, and calls nobody."""

import ipaddress
import logging
import os
import secrets
import site
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llenvs_ray.actors import ray_internals
from llenvs_ray.core.config import ClusterConfig
from llenvs_ray.core.errors import JobError, MachineError
from llenvs_ray.runtimes.deadlines import STALL_SECONDS
from llenvs_ray.runtimes.programs import TOOLS_FOLDER

OBJECT_STORE_BYTES = 256 * 2**20
ADDRESS, TOKEN = "address", "token"
"""The files of a cluster's folder."""
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name, this variable makes Ray use 127.0.0.1 on Linux too."""
NO_USAGE_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "no_grpc_proxy": "127.0.0.1,localhost",
}
"""With usage reports off, a head still sends one that says so, unless the URL is empty. The last variable keeps
metrics from going to a site's proxy."""
_QUICK_RECONNECT = {
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "1000",
}
"""A raylet that asks for its object store too early would sleep for a second."""
NO_MEMORY_MONITOR = {"RAY_memory_monitor_refresh_ms": "0"}
"""When memory runs low, Ray would kill an actor with all its rollouts, and not the process that took the memory."""
_TOKEN = secrets.token_hex(32)
"""Every embedded Ray of this process has the same token, because Ray reads it only once."""
_HEAD_SECONDS, _CONNECT_SECONDS = 4 * STALL_SECONDS, 5
_embedded_address: str | None = None
"""The address of the last Ray that this process started."""


def connect(config: ClusterConfig, scratch: Path, give_up: threading.Event | None = None) -> bool:
    """Start or join Ray. Returns False if this process is on a Ray already, which is then used as it is."""
    if is_connected():
        return False
    os.environ.update(NO_USAGE_REPORTS)
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # Ray's handler would take SIGTERM from the engine.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # Under `uv run`, Ray would copy the folder for each actor.
    if config.folder:
        address = await_head(config.folder, give_up)
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(config.folder / TOKEN))
        _join(address, _HEAD_SECONDS, give_up)
    elif config.address:
        if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        if ":" in config.address and (why := why_unreachable(config.address)):
            raise JobError(f"Cannot join the Ray cluster at {config.address}: {why}. Check `cluster.address`.")
        _join(config.address)
    else:
        _start(scratch)
    return True


def is_connected() -> bool:
    return bool((ray := sys.modules.get("ray")) and ray.is_initialized())


def head_address() -> str:
    import ray

    return str(ray.get_runtime_context().gcs_address)


def is_embedded() -> bool:
    """Whether the engine started the Ray that this process is on, which then has only this node."""
    return head_address() == _embedded_address


def disconnect() -> None:
    import ray

    if is_connected() and why_unreachable(head_address()):
        return  # A shutdown would wait for the head for ever.
    ray.shutdown()


def leave_if_stranded(status: int) -> None:
    """Exit at once if Ray could not be shut down, because Python's orderly exit would then hang or crash."""
    if is_connected():
        sys.stdout.flush()
        os._exit(status)


def has_token() -> bool:
    return os.environ.get("RAY_AUTH_MODE", "").lower() == "token"


def await_head(folder: Path, give_up: threading.Event | None = None) -> str:
    """Return the head's address once it answers. Nodes and jobs may be started before the head.

    Another thread can set `give_up` to end the wait.
    """
    deadline, why = time.monotonic() + _HEAD_SECONDS, "no head has written its address"
    while time.monotonic() < deadline and folder.is_dir() and not (give_up and give_up.is_set()):
        with suppress(FileNotFoundError):
            if not (problem := why_unreachable(address := (folder / ADDRESS).read_text().strip())):
                return address
            why = f"{address}: {problem}"
        time.sleep(0.2)
    why = why if folder.is_dir() else "there is no such folder"
    raise JobError(f"Cannot join the cluster of {folder} ({why}). Start it with `llenvs-ray node --head`.")


def is_loopback(address: str) -> bool:
    with suppress(OSError):
        return ipaddress.ip_address(socket.gethostbyname(address.partition(":")[0])).is_loopback
    return False


def private_home(folder: Path) -> dict[str, str]:
    """Return variables that give Ray a home folder, in which a file stops it from asking cloud metadata servers.

    The other variables keep what is under the real home folder within reach of Ray's workers.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"PYTHONUSERBASE": site.getuserbase(), "LLENVS_RAY_TOOLS": TOOLS_FOLDER, "HOME": str(folder)}


def why_unreachable(address: str) -> str | None:
    """Try to connect once. Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def _join(address: str, patience: float = 0, give_up: threading.Event | None = None) -> None:
    """A head answers before its own node is up, for which Ray waits only briefly. So try for `patience` seconds."""
    if is_loopback(address):
        _stay_on_loopback()
    import ray

    deadline = time.monotonic() + patience
    while True:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            return
        except Exception as error:  # Ray has no one class for this.
            is_early = type(error) is ConnectionError and isinstance(error.__cause__, RuntimeError)
            if is_early and time.monotonic() < deadline and not (give_up and give_up.is_set()):
                time.sleep(0.2)
                continue
            said = f"{str(error).strip()} {error.__cause__ or ''}".strip()
            advice = "This machine must be one of its nodes, with the same Ray, Python and token."
            raise JobError(f"Cannot join the Ray cluster at {address}: {said}\n{advice}") from error


def _start(scratch: Path) -> None:
    global _embedded_address
    _stay_on_loopback()
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_TOKEN)  # Every user of a shared node can reach loopback.
    os.environ.update(_QUICK_RECONNECT | NO_MEMORY_MONITOR)
    import ray

    try:
        with _at_home(scratch), ray_internals.without_cluster_services():
            ray.init(
                "local",
                num_cpus=1,  # Ray starts this many workers ahead. Actors ask for none.
                num_gpus=0,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _temp_dir=str(scratch / "ray"),
            )
    except Exception as error:
        raise MachineError(f"Ray does not start: {error}") from error
    _embedded_address = head_address()


def _stay_on_loopback() -> None:
    os.environ.update(LOOPBACK_ONLY)
    if "ray" in sys.modules:
        ray_internals.stay_on_loopback()


@contextmanager
def _at_home(folder: Path) -> Iterator[None]:
    home = str(Path.home())
    os.environ.update(private_home(folder))
    try:
        yield
    finally:
        os.environ["HOME"] = home
