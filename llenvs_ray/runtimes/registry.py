"""Runtimes by their `environment_type`."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.podman.session import open_podman

RUNTIMES: dict[str, Callable[[], AbstractContextManager[Runtime]]] = {"podman": open_podman}
"""Each entry opens its runtime on this node, and on exit removes all that was started through it."""
