"""The runtimes by their `environment_type`."""

import difflib
from contextlib import AbstractContextManager
from typing import Protocol

from llenvs_ray.core.errors import JobError
from llenvs_ray.core.params import DEFAULT_PARAMS, EnvParams
from llenvs_ray.runtimes.base import CACHE_BYTES, Runtime
from llenvs_ray.runtimes.harbor.runtime import PREFIX, harbor_kinds, open_harbor
from llenvs_ray.runtimes.images.podman import PodmanImages
from llenvs_ray.runtimes.images.sif import SifImages
from llenvs_ray.runtimes.images.squashed import SquashedImages
from llenvs_ray.runtimes.launchers.gvisor.launcher import GvisorLauncher
from llenvs_ray.runtimes.launchers.native.default_spec import default_template
from llenvs_ray.runtimes.launchers.native.launcher import NativeLauncher
from llenvs_ray.runtimes.launchers.podman.launcher import PodmanLauncher, spec_template
from llenvs_ray.runtimes.local import LocalRuntimeType


class RuntimeType(Protocol):
    def open(self, params: EnvParams, cache_bytes: int) -> AbstractContextManager[Runtime]:
        """Open the runtime on this node, with a snapshot cache of `cache_bytes`. On exit, remove what it started."""

    def why_no_dump(self) -> str | None:
        """Return why this machine can take no exact snapshot, as far as that shows without opening the runtime."""


RUNTIMES: dict[str, RuntimeType] = {
    "podman": LocalRuntimeType(PodmanImages, NativeLauncher(spec_template, fallback=PodmanLauncher())),
    "podman-hpc": LocalRuntimeType(SquashedImages, NativeLauncher(spec_template, fallback=PodmanLauncher())),
    "apptainer-hpc": LocalRuntimeType(SifImages, NativeLauncher(default_template), honours_rootfs_mode=True),
    "gvisor": LocalRuntimeType(PodmanImages, GvisorLauncher()),
}
"""The engine's own runtimes. Every other `environment_type` names one of Harbor's environments."""


def is_own(params: EnvParams) -> bool:
    """Return whether the runtime is the engine's own, and not Harbor's. Raise `JobError` if it is neither."""
    kind = params.environment_type
    if params.env_factory or kind in RUNTIMES:
        return not params.env_factory
    if kind.removeprefix(PREFIX) in harbor_kinds():
        return False
    close = difflib.get_close_matches(kind, [*RUNTIMES, *harbor_kinds()], 1)
    known = f"Use {', '.join(RUNTIMES)}, or one of Harbor's, such as docker or {PREFIX}podman"
    raise JobError(f"`environment_type` {kind} is unknown. {known}" + (f"; did you mean {close[0]}?" if close else "."))


def open_runtime(params: EnvParams = DEFAULT_PARAMS, cache_bytes: int = CACHE_BYTES) -> AbstractContextManager[Runtime]:
    return RUNTIMES[params.environment_type].open(params, cache_bytes) if is_own(params) else open_harbor(params)
