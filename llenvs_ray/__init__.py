"""Monte Carlo rollouts from saved container states. The names in `__all__` are the whole public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llenvs_ray.core.errors import LlenvsError
    from llenvs_ray.env.adapter import HarborAdapter
    from llenvs_ray.env.state import Action, HarborHidden

__all__ = ["Action", "HarborAdapter", "HarborHidden", "LlenvsError"]

# Loaded on first use, so that the CLI and helper processes start without importing Harbor.
_HOMES = {
    "Action": "env.state",
    "HarborAdapter": "env.adapter",
    "HarborHidden": "env.state",
    "LlenvsError": "core.errors",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
