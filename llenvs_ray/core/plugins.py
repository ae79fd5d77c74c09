"""Lets the engine call the adapters in `api/` without depending on them.

A user's policy class and reward functions take llenvs' states, which only `api/` knows. Its adapters for them plug in
by name, and are imported only where a job has such code.
"""

import pkgutil
from collections.abc import Callable
from typing import Any


def late_bound(import_path: str) -> Callable[..., Any]:
    """Return a stand-in for the function or class at `module:name`, which imports it when it is first called."""
    return lambda *arguments: pkgutil.resolve_name(import_path)(*arguments)
