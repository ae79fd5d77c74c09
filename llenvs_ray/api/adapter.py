"""The entry point of the Python API."""

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from harbor.models.task.task import Task as HarborTask

from llenvs_ray.api.blocking import wait
from llenvs_ray.api.environment import HarborEnvironment
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.jobfile import validated
from llenvs_ray.core.params import EnvironmentConfig, EnvParams
from llenvs_ray.restore.eligibility import SnapshotEligibility, eligibility
from llenvs_ray.runtimes.registry import is_own
from llenvs_ray.tasks.catalog import Catalog, load_catalog
from llenvs_ray.tasks.registry import list_datasets

DEFAULT_DATASET = "terminal-bench@2.0"


class HarborAdapter:
    """Each method takes a registry dataset's `name`, or `dataset_path` or `tasks` among its `params`.

    `params` are the keys of a job file's `environment.params`. A task that does not load is left out with a warning.
    """

    def get_environment(
        self,
        name: str = DEFAULT_DATASET,
        *,
        difficulties: Collection[str] | None = None,
        reward_key: str | None = None,
        count_unfaithful: bool = False,
        **params: Any,
    ) -> HarborEnvironment:
        """A task that the runtime cannot honour keeps its index, and `reset` refuses it.

        With `count_unfaithful`, an episode gets a reward even if its restore is not known to be faithful.
        """
        if not isinstance(count_unfaithful, bool):
            raise JobError(f"`count_unfaithful` should be True or False, but got {count_unfaithful!r:.60}.")
        config, catalog = _load("get_environment", name, params, difficulties=difficulties, reward_key=reward_key)
        for key, refusal in catalog.runnable(lambda _: is_own(config.params)).broken.items():
            if key not in catalog.broken:
                warnings.warn(str(refusal), stacklevel=2)
        tasks = catalog.copied(config.params).tasks
        return HarborEnvironment(dict(enumerate(tasks)), config, count_unfaithful=count_unfaithful)

    def load_tasks(
        self, name: str = DEFAULT_DATASET, *, difficulties: Collection[str] | None = None, **params: Any
    ) -> tuple[HarborTask, ...]:
        return tuple(task.harbor for task in _load("load_tasks", name, params, difficulties=difficulties)[1].tasks)

    def get_task_difficulties(self, name: str = DEFAULT_DATASET, **params: Any) -> dict[str, str]:
        return {task.key.name: task.difficulty for task in _load("get_task_difficulties", name, params)[1].tasks}

    def inspect_snapshot_eligibility(
        self, name: str = DEFAULT_DATASET, *, difficulties: Collection[str] | None = None, **params: Any
    ) -> tuple[SnapshotEligibility, ...]:
        config, catalog = _load("inspect_snapshot_eligibility", name, params, difficulties=difficulties)
        return tuple(eligibility(task, config.params) for task in catalog.tasks)

    def list_environments(
        self, *, registry_path: Path | str | None = None, registry_url: str | None = None
    ) -> list[str]:
        """The registry's datasets, as `name@version`."""
        source = {"registry_path": registry_path, "registry_url": registry_url}
        return wait(list_datasets(validated(EnvParams, source, "The call to list_environments()")))


def _load(method: str, name: str, params: dict[str, Any], **settings: object) -> tuple[EnvironmentConfig, Catalog]:
    config = validated(EnvironmentConfig, {"name": name, "params": params, **settings}, f"The call to {method}()")
    is_own(config.params)  # A wrong argument is named before any download.
    config.params.check_hooks()
    catalog = wait(load_catalog(config))
    for error in catalog.broken.values():
        warnings.warn(str(error), stacklevel=3)
    return config, catalog
