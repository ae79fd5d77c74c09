"""The entry point of the Python API."""

import warnings
from collections.abc import Collection
from typing import Any

from llenvs_ray.core.config import EnvironmentConfig
from llenvs_ray.core.jobfile import validated
from llenvs_ray.env.blocking import wait
from llenvs_ray.env.environment import HarborEnvironment
from llenvs_ray.tasks.catalog import load_catalog


class HarborAdapter:
    def get_environment(
        self,
        name: str = "terminal-bench@2.0",
        *,
        difficulties: Collection[str] | None = None,
        reward_key: str | None = None,
        **params: Any,
    ) -> HarborEnvironment:
        """An environment over the tasks of a registry dataset, or of `dataset_path`, sorted by name.

        `params` are the keys of a job file's `environment.params`. A broken task is left out with a warning.
        """
        settings = {"name": name, "difficulties": difficulties, "reward_key": reward_key, "params": params}
        config = validated(EnvironmentConfig, settings, "The call to get_environment()")
        catalog = wait(load_catalog(config))
        for error in catalog.broken.values():
            warnings.warn(str(error), stacklevel=2)
        return HarborEnvironment(catalog.tasks, config)
