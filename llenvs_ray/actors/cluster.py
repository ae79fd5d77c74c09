"""Starting or joining Ray. An embedded Ray listens on loopback, wants a token, and calls nobody."""

import ipaddress
import logging
import os
import secrets
import site
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llenvs_ray.actors.lean import lean
from llenvs_ray.core.config import ClusterConfig
from llenvs_ray.core.errors import JobError, MachineError

OBJECT_STORE_BYTES = 256 * 2**20
ADDRESS, TOKEN = "address", "token"
"""The files of a cluster's folder."""
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""On every system, this means 127.0.0.1."""
NO_CALLS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "", "no_grpc_proxy": "127.0.0.1,localhost"}
"""With usage reports off, a head still sends one that says so. And metrics would go to a site's proxy."""
_EAGER = {"RAY_raylet_client_connect_timeout_milliseconds": "20", "RAY_raylet_client_num_connect_attempts": "1000"}
"""A raylet that asks for its object store too early would sleep for a second."""
NO_MEMORY_MONITOR = {"RAY_memory_monitor_refresh_ms": "0"}
"""When memory runs low, Ray would kill an actor with all its rollouts, and not the process that took the memory."""
_TOKEN = secrets.token_hex(32)
"""One for the process, because Ray reads it once."""
_HEAD_SECONDS, _CONNECT_SECONDS = 120, 5


def connect(config: ClusterConfig, scratch: Path) -> bool:
    """False if this process is on a Ray already, which is then used as it is."""
    if (imported := sys.modules.get("ray")) and imported.is_initialized():
        return False
    os.environ.update(NO_CALLS)
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # It would take SIGTERM from the engine's own clean stop.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # Under `uv run`, it would copy the user's folder for each actor.
    if config.folder:
        address = await_head(config.folder)
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(config.folder / TOKEN))
        _join(address)
    elif config.address:
        if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        if ":" in config.address and (why := why_unreachable(config.address)):
            raise JobError(f"Cannot join the Ray cluster at {config.address}: {why}. Check `cluster.address`.")
        _join(config.address)
    else:
        _start(scratch)
    return True


def disconnect() -> None:
    import ray

    if ray.is_initialized() and why_unreachable(ray.get_runtime_context().gcs_address):
        return  # It would wait for the head.
    ray.shutdown()


def leave_if_stranded(status: int) -> None:
    """Python's orderly exit hangs or crashes in a Ray that could not be shut down."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        sys.stdout.flush()
        os._exit(status)


def has_token() -> bool:
    return os.environ.get("RAY_AUTH_MODE", "").lower() == "token"


def await_head(folder: Path) -> str:
    """Its address. Nodes and jobs may be started before it."""
    deadline, why = time.monotonic() + _HEAD_SECONDS, "no head has written its address"
    while time.monotonic() < deadline and folder.is_dir():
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
    """Variables for Ray's own processes. Unless they find this file, they ask the clouds' metadata addresses."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"PYTHONUSERBASE": site.getuserbase(), "HOME": str(folder)}


def why_unreachable(address: str) -> str | None:
    """Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def _join(address: str) -> None:
    if is_loopback(address):
        _stay_on_loopback()
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray has no one class for this.
        advice = "This machine must be one of its nodes, with the same Ray, Python and token."
        raise JobError(f"Cannot join the Ray cluster at {address}: {str(error).strip()}\n{advice}") from error


def _start(scratch: Path) -> None:
    _stay_on_loopback()
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_TOKEN)  # Every user of a shared node can reach loopback.
    os.environ.update(_EAGER | NO_MEMORY_MONITOR)
    import ray

    try:
        with _at_home(scratch), lean():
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


def _stay_on_loopback() -> None:
    os.environ.update(LOOPBACK_ONLY)
    if imported := sys.modules.get("ray"):  # It has read that variable already.
        imported._private.ray_constants.ENABLE_RAY_CLUSTER = False


@contextmanager
def _at_home(folder: Path) -> Iterator[None]:
    home = str(Path.home())
    os.environ.update(private_home(folder))
    try:
        yield
    finally:
        os.environ["HOME"] = home
