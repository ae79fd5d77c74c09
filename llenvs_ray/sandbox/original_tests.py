"""What the image and the task's start-up put in `/tests`, recorded outside the container before a policy acts.

A grading starts from this record, so nothing that the policy did to `/tests` reaches the verifier. A record is a tar
archive, or an empty file where there was no such directory.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from llenvs_ray.core.errors import MachineError
from llenvs_ray.core.files import staged
from llenvs_ray.core.ids import digest
from llenvs_ray.core.records import TaskKey
from llenvs_ray.runtimes.isolation.settings import TESTS
from llenvs_ray.sandbox.channel import Channel
from llenvs_ray.sandbox.prepared_task import PreparedTask

_RECORD = "original-tests"


def shared_record(prepared: PreparedTask) -> Path:
    """The path of the record from the task's first fresh container on this node. Restored containers use it."""
    return _shared_record(prepared.runtime.scratch, prepared.task.key, prepared.image.id)


@lru_cache(4096)
def _shared_record(scratch: Path, task: TaskKey, image_id: str) -> Path:
    return scratch / f"{_RECORD}-{digest(task, image_id)}"


async def record_original_tests(prepared: PreparedTask, channel: Channel, scratch: Path) -> Path | None:
    """Record `/tests`, unless the node already has a record that is valid for this container.

    If the task runs code at start-up, `/tests` can differ between containers, so each keeps its own record in
    `scratch`. That record's path is returned.
    """
    if not (prepared.task.steps and prepared.params.verify):
        return None
    shared, task = shared_record(prepared), prepared.task
    runs_code = prepared.image.entrypoint or task.services or (task.main and task.main.command)
    varies = runs_code or task.harbor.has_steps or not prepared.runtime.builds_images
    if shared.exists() and not varies:
        return None
    with _writing(shared.parent), staged(shared.parent) as draft:
        with draft.open("wb") as file:
            if await channel.pack(TESTS, sys.maxsize, (), file) != "directory":
                file.truncate(0)
        if varies:
            scratch.mkdir(exist_ok=True)
            (scratch / _RECORD).hardlink_to(draft)
        if not shared.exists():
            draft.replace(shared)
    return scratch / _RECORD if varies else None


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(f"Cannot write to the scratch folder {folder}: {error.strerror}.") from error
