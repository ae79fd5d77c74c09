"""The tasks that a job names. A broken task is reported beside the good ones and stops none of them."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from llenvs_ray.core.config import EnvironmentConfig
from llenvs_ray.core.errors import JobError, TaskError
from llenvs_ray.core.records import TaskKey
from llenvs_ray.tasks.task import Task, checksum, load_task


@dataclass(frozen=True)
class Catalog:
    tasks: tuple[Task, ...]
    """Sorted by name, so that a task's index is stable."""
    broken: dict[TaskKey, TaskError]


async def load_catalog(config: EnvironmentConfig) -> Catalog:
    paths = config.params.dataset_path
    folders = [folder for path in paths for folder in _task_folders(path)] if paths else await _download(config)
    tasks: dict[TaskKey, Task] = {}
    broken: dict[TaskKey, TaskError] = {}
    for folder in folders:
        try:
            task = load_task(folder)
        except TaskError as error:
            if _named(config, folder.name):
                broken[TaskKey(folder.name, checksum(folder))] = error
        else:
            wanted = config.difficulties is None or task.difficulty in config.difficulties
            if wanted and _named(config, task.key.name, folder.name):
                tasks[task.key] = task
    if not tasks:
        filtered = f"None of the {len(folders)} tasks passes `difficulties`, `include` and `exclude`. Loosen them."
        raise JobError("\n".join(map(str, broken.values())) or filtered)
    return Catalog(tuple(tasks[key] for key in sorted(tasks)), broken)


def _named(config: EnvironmentConfig, *names: str) -> bool:
    def matches(patterns: list[str]) -> bool:
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

    return (config.include is None or matches(config.include)) and not matches(config.exclude)


def _task_folders(path: Path) -> list[Path]:
    def is_task(folder: Path) -> bool:
        # Either file will do, so that a task which lacks the other is reported and not passed over.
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


async def _download(config: EnvironmentConfig) -> list[Path]:
    # The registry client takes longer to import than the rest of Harbor, and local tasks do without it.
    from harbor.registry.client.factory import RegistryClientFactory

    assert config.name is not None
    try:
        client = RegistryClientFactory.create(config.params.registry_url, config.params.registry_path)
        return [item.downloaded_path for item in await client.download_dataset(config.name)]
    except Exception as error:  # Harbor lets the errors of its HTTP, database and Git clients through.
        raise JobError(
            f"Cannot get the dataset {config.name} from Harbor's registry: {error}. "
            "Check `name`, or give a local folder as `dataset_path`."
        ) from error
