"""The images that a dataset's states stand on. A task that is built again gives another, which no snapshot fits."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from llenvs_ray.core.records import SavedState
from llenvs_ray.sandbox.prepared_task import PreparedTask

FOLDER = "images"


class StoredImages:
    def __init__(self, output: Path, states: Iterable[SavedState]) -> None:
        self._folder = output / FOLDER
        self._ids = {state.task: found.image_id for state in states if (found := state.checkpoint.fingerprint)}
        self._kept: set[str] = set()

    async def as_saved(self, prepared: PreparedTask) -> PreparedTask:
        """On the image of the task's stored states, if this machine or the dataset has it."""
        wanted = self._ids.get(prepared.task.key, prepared.image.id)
        if wanted == prepared.image.id or prepared.task.services:
            return prepared
        image = await prepared.runtime.earlier_image(wanted, self._folder / f"{wanted}.tar")
        # An added layer's own settings are not the task's.
        if image and (prepared.params.wants_tmux or prepared.params.setup_script):
            image = replace(prepared.image, id=image.id)
        return replace(prepared, image=image) if image else prepared

    async def keep(self, prepared: PreparedTask) -> None:
        archive = self._folder / f"{prepared.image.id}.tar"
        if not archive.exists() and prepared.image.id not in self._kept:
            self._kept.add(prepared.image.id)
            self._folder.mkdir(exist_ok=True)
            await prepared.runtime.export_image(prepared.image, archive)
