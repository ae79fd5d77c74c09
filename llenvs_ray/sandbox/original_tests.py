"""What the image and the task's start-up put in `/tests`, recorded outside the container before a policy acts.

A grading starts from this record, so nothing that the policy did to `/tests` reaches the verifier. A record is a tar
archive, or an empty file where there was no such directory.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llenvs_ray.core.errors import MachineError
from llenvs_ray.core.files import staged
from llenvs_ray.core.ids import digest
from llenvs_ray.runtimes.isolation.settings import TESTS
from llenvs_ray.sandbox.channel import Channel
from llenvs_ray.sandbox.prepared_task import PreparedTask

OWN_RECORD = "original-tests"
"""The name of a record in a sandbox's own scratch folder."""


def shared_record(prepared: PreparedTask) -> Path:
    """That of the task's first fresh container on this node. Copies use it."""
    return prepared.runtime.scratch / f"{OWN_RECORD}-{digest(prepared.task.key, prepared.image.id)}"


async def record_original_tests(prepared: PreparedTask, channel: Channel, scratch: Path) -> None:
    """Where code runs at the start, `/tests` can differ between containers, so each keeps a record in `scratch`."""
    if not (prepared.task.steps and prepared.params.verify):
        return
    shared, task = shared_record(prepared), prepared.task
    varies = prepared.image.entrypoint or task.services or task.harbor.has_steps or not prepared.runtime.builds_images
    if shared.exists() and not varies:
        return
    with _writing(shared.parent), staged(shared.parent) as draft:
        with draft.open("wb") as file:
            if await channel.pack(TESTS, sys.maxsize, (), file) != "directory":
                file.truncate(0)
        if varies:
            scratch.mkdir(exist_ok=True)
            (scratch / OWN_RECORD).hardlink_to(draft)
        if not shared.exists():
            draft.replace(shared)


def share_original_tests(scratch: Path, copys_scratch: Path) -> None:
    """Give a copy the record of the container that it was made from, if that has one of its own."""
    if (scratch / OWN_RECORD).exists():
        with _writing(scratch):
            copys_scratch.mkdir(exist_ok=True)
            (copys_scratch / OWN_RECORD).hardlink_to(scratch / OWN_RECORD)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(f"Cannot write to the scratch folder {folder}: {error.strerror}.") from error
