"""Runs `ray start` on loopback. Ray's own switch for that refuses a second node, so only the child processes get it."""

import os

import ray  # noqa: F401  It must be imported before the switch is set.

from llenvs_ray.actors.cluster import LOOPBACK_ONLY
from llenvs_ray.actors.ray_internals import run_cli_on_loopback

if __name__ == "__main__":
    os.environ.update(LOOPBACK_ONLY)
    run_cli_on_loopback()
