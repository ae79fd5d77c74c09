"""The actor that holds a job's runtimes open on one of the other nodes. When it dies, their node daemons clear up."""

import asyncio
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Self

from llenvs_ray.core.errors import LlenvsError
from llenvs_ray.core.ids import digest
from llenvs_ray.core.params import EnvParams
from llenvs_ray.runtimes import programs
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import open_runtime

_PACKAGES = ("llenvs-ray", "harbor", "podman", "pydantic", "litellm")
"""Those that decide what a rollout does. Ray compares its own version, and Python's."""


@dataclass(frozen=True)
class Setting:
    """What an actor needs of the driver's. On a cluster that was already running, it inherits nothing."""

    environ: dict[str, str]
    path: list[str]

    @classmethod
    def with_variables(cls, names: Iterable[str]) -> Self:
        environ = {name: os.environ[name] for name in names if name in os.environ}
        return cls(environ | {"HOME": str(Path.home())}, [os.path.abspath(folder) for folder in sys.path])

    def adopt(self) -> None:
        sys.path += [folder for folder in self.path if folder not in sys.path]  # For the user's own code.
        os.environ.update(self.environ)
        programs.ENV.update(HOME=os.environ["HOME"])


@dataclass(frozen=True)
class Order:
    params: dict[str, EnvParams]
    """By `environment_type`."""
    cache_bytes: int
    shared: list[Path]
    """What every node must see."""


@cache
def versions() -> dict[str, str]:
    """The engine's own code counts too, because a checkout can change under one version number."""
    sources = sorted(path for kind in ("py", "sh") for path in Path(str(files("llenvs_ray"))).rglob(f"*.{kind}"))
    code = digest([path.read_text(encoding="utf-8") for path in sources])[:8]
    return {name: version(name) for name in _PACKAGES} | {"llenvs-ray's code": code}


class Agent:
    def __init__(self, setting: Setting) -> None:
        setting.adopt()
        self._held = ExitStack()
        self._runtimes: dict[str, Runtime] = {}

    async def versions(self) -> dict[str, str]:
        return versions()

    async def open(self, order: Order) -> dict[str, Runtime] | str:
        """The runtimes, or why there are none."""
        if missing := next((path for path in order.shared if not path.exists()), None):
            return f"It does not see {missing}, which must be on a shared filesystem."
        try:
            for kind, params in order.params.items():
                self._runtimes[kind] = self._held.enter_context(open_runtime(params, order.cache_bytes))
        except LlenvsError as error:
            self._held.close()
            return str(error)
        return self._runtimes

    async def reap(self, owner: str) -> None:
        for runtime in self._runtimes.values():
            await runtime.reap(owner)

    async def close(self) -> None:
        self._held.close()

    async def live(self) -> None:
        """Never returns, so that the caller learns of its death."""
        await asyncio.Event().wait()
