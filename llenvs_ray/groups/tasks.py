"""A pool's tasks: found by name, and prepared when the first request asks for them."""

import asyncio
import difflib
from collections import defaultdict

from llenvs_ray.core.errors import JobError, RolloutError
from llenvs_ray.core.records import TaskKey
from llenvs_ray.groups.requests import NotFoundError
from llenvs_ray.jobs.images import StoredImages
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.scheduler.preparation import TaskPreparer
from llenvs_ray.tasks.catalog import Catalog
from llenvs_ray.tasks.task import Task


class PoolTasks:
    def __init__(self, catalog: Catalog, preparer: TaskPreparer, images: StoredImages, *, keeps_images: bool) -> None:
        self.preparer, self._images, self._keeps_images = preparer, images, keeps_images
        self._broken = {key.name: error for key, error in catalog.broken.items()}
        self._found = defaultdict[TaskKey | str, list[Task]](list)
        for task in catalog.tasks:
            self._found[task.key].append(task)
            for name in set(task.names):
                self._found[name].append(task)
        self.names = list(dict.fromkeys(task.key.name for task in catalog.tasks))
        self._preparing: dict[TaskKey, asyncio.Task[PreparedTask | RolloutError]] = {}

    def find(self, name: TaskKey | str) -> Task:
        if len(found := self._found.get(name, [])) == 1:
            return found[0]
        if found:
            raise JobError(f"{len(found)} of the job's tasks have the name {name}. Exclude all but one.")
        if name in self._broken:
            raise JobError(str(self._broken[str(name)]))
        similar = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(str(name), self.names, 1))
        raise NotFoundError(f"The job has no task {name!r:.100}.{similar}")

    async def prepare(self, task: Task) -> PreparedTask | RolloutError:
        """A build goes on when the request that began it is cancelled."""
        if task.key not in self._preparing:
            self._preparing[task.key] = asyncio.create_task(self._prepare(task))
        return await asyncio.shield(self._preparing[task.key])

    def forget_failures(self) -> None:
        """A registry that was out of reach may be back."""
        self.preparer.forget_failures()
        for key, each in list(self._preparing.items()):
            if each.done() and (each.exception() or isinstance(each.result(), RolloutError)):
                del self._preparing[key]

    async def close(self) -> None:
        for each in self._preparing.values():
            each.cancel()
        await asyncio.gather(*self._preparing.values(), return_exceptions=True)

    async def _prepare(self, task: Task) -> PreparedTask | RolloutError:
        if not isinstance(prepared := await self.preparer.prepare(task), RolloutError):
            prepared = await self._images.as_saved(prepared)
            if self._keeps_images:
                await self._images.keep(prepared)
        return prepared
