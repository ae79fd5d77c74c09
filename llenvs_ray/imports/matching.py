"""Which task a trajectory was played on."""

import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from harbor.models.task.id import LocalTaskId
from harbor.models.trajectories import Trajectory
from harbor.models.trial.result import TrialResult

from llenvs_ray.core.errors import JobError, TaskError
from llenvs_ray.imports.turns import text_of
from llenvs_ray.tasks.task import Task, load_task


class Matcher:
    def __init__(self, given: Sequence[Task]) -> None:
        """Without `given` tasks, each is looked for where its trial says."""
        self._given, self._load = given, cache(load_task)
        self._checksums: dict[Path, set[str]] = {}

    def task_of(self, file: Path, document: Trajectory, result: TrialResult | None) -> Task:
        about = document.extra or {}
        name, checksum = (
            (result.task_name, result.task_checksum) if result else map(about.get, ("task_name", "task_checksum"))
        )
        if self._given:
            found = [task for task in self._given if name in task.names] if name else self._by_instruction(document)
        else:
            found = [self._where_it_was(file, result)]
        fitting = [task for task in found if not checksum or str(checksum) in self._checksums_of(task)]
        if found and not fitting:
            raise JobError(f"{file} was played on task {found[0].key.name} before that was edited.")
        if len(fitting) != 1:
            wanted = f"the name {name!r:.100}" if name else "its instruction"
            raise JobError(f"{file} needs one task with {wanted}, and `--tasks` has {len(fitting)}.")
        if len(fitting[0].steps) > 1:
            raise JobError(f"{file} is of a task of several steps, which cannot be imported.")
        return fitting[0]

    def _by_instruction(self, document: Trajectory) -> list[Task]:
        asked = next((text_of(step.message) for step in document.steps if step.source == "user"), "")
        return [task for task in self._given if len(self._given) == 1 or task.instruction.strip() in asked]

    def _where_it_was(self, file: Path, result: TrialResult | None) -> Task:
        if not result:
            raise JobError(f"{file} does not say where its task is. Name the folder of tasks with `--tasks`.")
        place = result.task_id.path if isinstance(result.task_id, LocalTaskId) else None
        if not (place and place.is_dir()):
            raise JobError(f"The task {result.task_name} of {file} is not here. Name its folder with `--tasks`.")
        try:
            return self._load(place.resolve())
        except TaskError as error:
            raise JobError(f"{file}: {error}") from None

    def _checksums_of(self, task: Task) -> set[str]:
        """The engine's and Harbor's."""
        if (folder := task.harbor.paths.task_dir) not in self._checksums:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._checksums[folder] = {task.key.checksum, task.harbor.checksum}
        return self._checksums[folder]
