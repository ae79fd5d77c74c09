"""Starting or joining Ray. An embedded Ray listens on loopback, wants a token, and calls nobody."""

import logging
import os
import secrets
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llenvs_ray.core.errors import JobError, MachineError

_OBJECT_STORE_BYTES = 256 * 2**20
_TOKEN = secrets.token_hex(32)
"""One for the process, because Ray reads it once."""


def connect(address: str | None, actors: int, scratch: Path) -> bool:
    """False if this process is on a Ray already, which is then used as it is."""
    if (imported := sys.modules.get("ray")) and imported.is_initialized():
        return False
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # It would take SIGTERM from the engine's own clean stop.
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On every system, this means 127.0.0.1.
        if imported:  # It has read that variable already.
            imported._private.ray_constants.ENABLE_RAY_CLUSTER = False
        # Every user of a shared node can reach loopback.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_TOKEN)
    import ray

    if address:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:  # Ray has no one class for this.
            raise JobError(f"Cannot join the Ray cluster at {address}: {error} Check `cluster.address`.") from error
        return True
    try:
        with _private_home(scratch):
            ray.init(
                "local",
                num_cpus=actors,  # Ray starts this many workers ahead.
                num_gpus=0,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _temp_dir=str(scratch / "ray"),
            )
    except Exception as error:
        raise MachineError(f"Ray does not start: {error}") from error
    return True


def disconnect() -> None:
    import ray

    ray.shutdown()


@contextmanager
def _private_home(folder: Path) -> Iterator[None]:
    """Unless it finds this file at home, Ray asks the clouds' metadata addresses where it runs."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(folder))
    try:
        yield
    finally:
        os.environ["HOME"] = home
