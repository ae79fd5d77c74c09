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
"""The file name of the record in a sandbox's own scratch folder."""


def shared_record(prepared: PreparedTask) -> Path:
    """The path of the record from the task's first fresh container on this node. Restored containers use it."""
    return prepared.runtime.scratch / f"{OWN_RECORD}-{digest(prepared.task.key, prepared.image.id)}"


async def record_original_tests(prepared: PreparedTask, channel: Channel, scratch: Path) -> None:
    """Record `/tests`, unless the node already has a record that is valid for this container.

    If the task runs code at start-up, `/tests` can differ between containers, so each keeps its own record in
    `scratch`.
    """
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


def share_original_tests(scratch: Path, copy_scratch: Path) -> None:
    """Give a copied container the record of its source, if the source has a record of its own."""
    if (scratch / OWN_RECORD).exists():
        with _writing(scratch):
            copy_scratch.mkdir(exist_ok=True)
            (copy_scratch / OWN_RECORD).hardlink_to(scratch / OWN_RECORD)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(f"Cannot write to the scratch folder {folder}: {error.strerror}.") from error
