"""The tasks that a job selects. A broken task is reported, and does not keep the others from running."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from harbor.models.task.task import Task as HarborTask

from llenvs_ray.core.errors import JobError, TaskError
from llenvs_ray.core.params import EnvironmentConfig, EnvParams
from llenvs_ray.core.records import TaskKey
from llenvs_ray.tasks.copies import from_copy
from llenvs_ray.tasks.images import checksum
from llenvs_ray.tasks.registry import download_dataset
from llenvs_ray.tasks.task import Task, load_task


@dataclass(frozen=True)
class Catalog:
    tasks: tuple[Task, ...]
    """Sorted by name, so that a task's index is stable. Tasks that were given as a list keep its order."""
    broken: dict[TaskKey, TaskError]

    def runnable(self, has_own_runtime: Callable[[Task], bool]) -> "Catalog":
        """Return a catalog in which the tasks that their runtime cannot run count as broken."""
        refused = {task.key: error for task in self.tasks if (error := task.refusal(own_runtime=has_own_runtime(task)))}
        tasks, broken = tuple(task for task in self.tasks if task.key not in refused), self.broken | refused
        if not tasks:
            raise JobError("\n".join(map(str, broken.values())))
        return Catalog(tasks, broken)

    def copied(self, params: EnvParams) -> "Catalog":
        """Return a catalog whose tasks are read from immutable copies. Only such tasks may be played."""
        tasks = [replace(from_copy(t, params.shared_images, graded=params.verify), index=t.index) for t in self.tasks]
        return Catalog(tuple(tasks), self.broken)


async def load_catalog(config: EnvironmentConfig) -> Catalog:
    sources = await _sources(config)
    tasks: dict[TaskKey, Task] = {}
    broken: dict[TaskKey, TaskError] = {}
    for source in sources:
        folder = source if isinstance(source, Path) else source.paths.task_dir
        try:
            task = load_task(source, graded=config.params.verify)
        except TaskError as error:
            if _is_selected(config, folder.name):
                broken[TaskKey(folder.name, checksum(folder))] = error
        else:
            wanted = config.difficulties is None or task.difficulty in config.difficulties
            if wanted and _is_selected(config, *task.names):
                tasks[task.key] = task
    if not tasks:
        filtered = f"None of the {len(sources)} tasks passes `difficulties`, `include` and `exclude`. Loosen them."
        raise JobError("\n".join(map(str, broken.values())) or filtered)
    keys = list(tasks) if config.params.tasks else sorted(tasks)
    return Catalog(tuple(replace(tasks[key], index=index) for index, key in enumerate(keys)), broken)


async def _sources(config: EnvironmentConfig) -> Sequence[Path | HarborTask]:
    if config.params.tasks:
        return config.params.tasks
    if config.params.dataset_path:
        return [folder for path in config.params.dataset_path for folder in _task_folders(path)]
    assert config.name is not None
    return await download_dataset(config.name, config.params)


def _is_selected(config: EnvironmentConfig, *names: str) -> bool:
    def matches(patterns: list[str]) -> bool:
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

    return (config.include is None or matches(config.include)) and not matches(config.exclude)


def _task_folders(path: Path) -> list[Path]:
    def is_task(folder: Path) -> bool:
        # Either file is enough, so that a task which lacks the other is reported as broken instead of being skipped.
        return (folder / "task.toml").exists() or (folder / "instruction.md").exists()

    try:
        folders = [path] if is_task(path) else sorted(child for child in path.iterdir() if is_task(child))
    except OSError as error:
        raise JobError(
            f"Cannot read the task folder {error.filename}: {error.strerror}. Check `dataset_path`; "
            "in a job file, a relative path starts from the file's folder."
        ) from None
    if not folders:
        raise JobError(f"{path} holds no task. `dataset_path` should be a folder with a task.toml, or its parent.")
    return folders
