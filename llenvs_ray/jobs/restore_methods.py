"""Refuses a restore method that a runtime cannot give, before any work is done."""

import asyncio
from collections.abc import Callable

from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError
from llenvs_ray.restore.self_test import why_no_snapshot
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import RUNTIMES
from llenvs_ray.sandbox.prepared_task import PreparedTask

_REMEDY = "Use `auto`, which takes the snapshots that it can"
_GVISOR = "`environment_type: gvisor`, whose exact snapshots need no CRIU"


def check_restore_method(job: Job, runtime: Runtime, note: Callable[[str], None]) -> None:
    match job.restore, runtime.why_no_layers, runtime.why_no_memory:
        case ("snapshot_fs", str(why), _) | ("snapshot_exact", _, str(why)):
            raise _refusal(job.restore, why)
        case "auto", str(why), str():
            note(f"No snapshots here ({why}): every state is restored by replay.")
        case "auto", None, str(why):
            lack = RUNTIMES["gvisor"].why_no_dump()
            outcome = f"get no value, because {lack}. Run `llenvs-ray setup`" if lack else "move their task to gVisor"
            note(f"No exact snapshots here ({why}): states with running processes {outcome}.")


class ExactSnapshotProof:
    """For a job that insists on exact snapshots: one real dump and restore on each runtime."""

    def __init__(self) -> None:
        self._lock, self._proven = asyncio.Lock(), set[str]()

    async def require(self, prepared: PreparedTask) -> None:
        async with self._lock:
            if prepared.params.environment_type not in self._proven:
                if why := await why_no_snapshot(prepared.runtime, prepared.image, memory=True):
                    raise _refusal("snapshot_exact", why)
                self._proven.add(prepared.params.environment_type)


def _refusal(method: str, why: str) -> JobError:
    remedy = f"{_REMEDY}, or {_GVISOR}" if method == "snapshot_exact" else "Use `auto`"
    return JobError(f"The restore method `{method}` cannot work here: {why}. {remedy}.")
