"""The pool behind a `TrajectoryRunner`. It opens with the first batch, and keeps its workers until it is closed."""

import asyncio
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from llenvs_ray.actors import cluster
from llenvs_ray.actors.node_manager import WorkerEnv
from llenvs_ray.api.blocking import wait
from llenvs_ray.api.sharing import shared, shared_runtime
from llenvs_ray.api.state_checks import store_at
from llenvs_ray.core.config import ClusterConfig
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.params import EnvironmentConfig, EnvParams
from llenvs_ray.core.policy_config import PolicyConfig
from llenvs_ray.runtimes.base import CACHE_BYTES
from llenvs_ray.scheduler.pool import WorkerPool
from llenvs_ray.scheduler.preparation import TaskPreparer
from llenvs_ray.scheduler.ray_pool import node_config_for, ray_pool, worker_env_for
from llenvs_ray.tasks.task import Task


class RunnerPool:
    def __init__(
        self, environment: EnvironmentConfig, tasks: Collection[Task], policy: PolicyConfig, config: ClusterConfig
    ) -> None:
        self._environment, self._tasks, self._policy, self._config = environment, tasks, policy, config
        self._open: tuple[WorkerPool, TaskPreparer, WorkerEnv] | None = None
        self._exit_stack = ExitStack()

    def get(self) -> tuple[WorkerPool, TaskPreparer]:
        """Return the open pool. It is replaced if it has failed, or its workers have outdated variables."""
        worker_env = worker_env_for(self._environment, self._tasks, [self._policy])
        if self._open and (
            self._open[0].error or self._open[2].environ != worker_env.environ or not cluster.is_connected()
        ):
            self.close()
        self._open = self._open or (*self._start(worker_env), worker_env)
        return self._open[:2]

    def close(self) -> None:
        self._open = None
        self._exit_stack.close()

    def _start(self, worker_env: WorkerEnv) -> tuple[WorkerPool, TaskPreparer]:
        params, root = self._environment.params, self._environment.params.snapshot_artifact_root
        paths = [folder for folder in ([store_at(root).blobs.folder] if root else []) if folder.exists()]
        node_config = node_config_for(self._environment, self._tasks, CACHE_BYTES, paths)
        with ExitStack() as stack:
            runtimes = {params.environment_type: stack.enter_context(shared_runtime(params))}
            stack.enter_context(shared("ray", partial(_ray, self._config, params)))
            if self._config.is_external and cluster.is_embedded():
                raise JobError("A program can be on one Ray only. Close the runners without a `cluster` first.")
            pool = ray_pool(self._config, runtimes, node_config, worker_env, [self._policy], warnings.warn)
            stack.callback(lambda: wait(pool.close()))
            self._exit_stack.push(stack.pop_all())
        return pool, TaskPreparer(runtimes, self._environment)


@contextmanager
def _ray(config: ClusterConfig, params: EnvParams) -> Iterator[None]:
    """An embedded Ray keeps its files in a runtime's folder, and ends with the thread that started it."""
    with shared_runtime(params) as runtime:
        has_connected = wait(asyncio.to_thread(cluster.connect, config, runtime.short_folder))
        try:
            yield
        finally:
            if has_connected:
                cluster.disconnect()
