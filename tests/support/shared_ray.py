"""shared_ray.py FOLDER: runs a Ray on loopback until its input closes, and prints the variables for joining it.

Its workers come from a fork server that has imported Ray with those variables. Jobs can use that too, at FOLDER/forks.
"""

import json
import os
import shlex
import sys
from importlib import import_module
from pathlib import Path

import fork_server

from llenvs_ray.actors import cluster, ray_internals
from llenvs_ray.core.config import ClusterConfig

folder = Path(sys.argv[1])


def with_forked_workers():
    """The engine calls this once it has set Ray's variables, and before Ray has any thread or process."""
    from ray._private import services

    for name in ("ray.dag", "ray.util.metrics", "ray._common.pydantic_compat", "ray._common.usage.usage_lib"):
        import_module(name)
    with fork_server.listening(folder / "forks") as listener:
        if os.fork() == 0:
            fork_server.serve(listener)

    def start(command, *arguments, start=services.start_ray_process, **options):
        # A worker's command is `python setup_worker.py default_worker.py`, and the raylet drops the first script.
        client = shlex.join([*fork_server.CLIENT[1:], str(folder / "forks"), "-"])
        command = [word.replace("setup_worker.py ", f"setup_worker.py {client} ") for word in command]
        return start(command, *arguments, **options)

    services.start_ray_process = start
    return without_cluster_services()


without_cluster_services = ray_internals.without_cluster_services
ray_internals.without_cluster_services = with_forked_workers
cluster.connect(ClusterConfig(), folder)
variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
print(json.dumps(variables | {"RAY_ADDRESS": sys.modules["ray"].get_runtime_context().gcs_address}), flush=True)
sys.stdin.read()
cluster.disconnect()
