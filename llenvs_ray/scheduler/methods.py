"""Refusing a restore method that a runtime cannot give, before any work."""

from collections.abc import Callable

from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError
from llenvs_ray.runtimes.base import Runtime

_REMEDY = "Use `auto`, which takes the snapshots that it can"
_GVISOR = "`environment_type: gvisor`, whose exact snapshots need no root"


def check_method(job: Job, runtime: Runtime, note: Callable[[str], None]) -> None:
    match job.restore, runtime.why_no_layers, runtime.why_no_memory:
        case ("snapshot_fs", str(why), _) | ("snapshot_exact", _, str(why)):
            raise refusal(job.restore, why)
        case "auto", str(why), str():
            note(f"No snapshots here ({why}): every state is restored by replay.")
        case "auto", None, str(why):
            note(f"No exact snapshots here ({why}): states with running processes get no value. Try {_GVISOR}.")


def refusal(method: str, why: str) -> JobError:
    remedy = f"{_REMEDY}, or {_GVISOR}" if method == "snapshot_exact" else "Use `auto`"
    return JobError(f"The restore method `{method}` cannot work here: {why}. {remedy}.")
