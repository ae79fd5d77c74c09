"""Runs `ray start` with changes that Ray has no option for. The first argument lists them, and the rest are Ray's."""

import os
import sys
from contextlib import nullcontext

import ray  # noqa: F401  It must be imported before the switch is set.

from llenvs_ray.actors import ray_internals
from llenvs_ray.actors.cluster import LOOPBACK_ONLY

if __name__ == "__main__":
    changes = sys.argv.pop(1).split(",")
    if "loopback" in changes:  # Ray's own switch refuses a second node, so only the child processes get it.
        os.environ.update(LOOPBACK_ONLY)
    with ray_internals.without_cluster_services() if "lean" in changes else nullcontext():
        ray_internals.run_cli(on_loopback="loopback" in changes)
