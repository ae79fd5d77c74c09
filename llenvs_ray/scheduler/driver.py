"""Drives a line-up: builds images, keeps every slot busy, and hands on what comes back. Jobs and runners share it."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from harbor.utils.env import get_required_host_vars

from llenvs_ray.actors.agent import Order, Setting
from llenvs_ray.actors.messages import Event, Fatal, Finished, Joined, Left, Notice, Saved, Spent, Work
from llenvs_ray.actors.pool import SLOTS_PER_ACTOR, RayPool
from llenvs_ray.core.allocation import Resources
from llenvs_ray.core.config import ClusterConfig
from llenvs_ray.core.errors import LlenvsError, MachineError, RolloutError
from llenvs_ray.core.params import EnvironmentConfig
from llenvs_ray.core.policy_config import ModelConfig, PolicyConfig
from llenvs_ray.core.records import Rollout, TaskKey
from llenvs_ray.core.suspension import suspended_since, suspended_so_far
from llenvs_ray.policies.registry import check_policy
from llenvs_ray.runtimes.base import CACHE_BYTES, Runtime
from llenvs_ray.sandbox.prepared_task import PreparedTask, prepare_task
from llenvs_ray.scheduler.lineup import Assignment, RolloutQueue
from llenvs_ray.scheduler.placement import Placement, share_of
from llenvs_ray.scheduler.sizing import SMALLEST, Requirements
from llenvs_ray.tasks.task import Task

_BUILDS_AT_ONCE = 2
_TICK = 0.25
_LOOK_UP_SECONDS = 1
"""An image that is there already is found within this time."""


class Client(Protocol):
    """Says what each rollout is, and takes what comes of it."""

    @property
    def lineup(self) -> RolloutQueue: ...

    @property
    def policies(self) -> Iterable[PolicyConfig]: ...

    def work(self, assignment: Assignment, prepared: PreparedTask) -> Work: ...

    async def prepare(self, prepared: PreparedTask) -> PreparedTask:
        """The stage to use. Raise to stop the run before the task's first rollout."""

    def give_up(self, task: TaskKey, error: RolloutError) -> None: ...

    def saved(self, event: Saved) -> None: ...

    def finished(self, rollout: Rollout) -> None: ...

    def spent(self, tokens: int | None) -> None: ...

    def note(self, message: str) -> None: ...

    def tick(self, placement: Placement, building: list[str]) -> None:
        """`building` names the tasks whose images are taking a while."""


class Driver:
    _placement: Placement

    def __init__(
        self, client: Client, runtimes: Mapping[str, Runtime], environment: EnvironmentConfig, tasks: Iterable[Task]
    ) -> None:
        """`runtimes` are by `environment_type`."""
        self._client, self._lineup, self._runtimes, self._environment = client, client.lineup, runtimes, environment
        self._tasks = {task.key: task for task in tasks}
        self._stages: dict[TaskKey, PreparedTask] = {}
        self._building: dict[TaskKey, float] = {}
        """When each build that is under way began."""
        self._inbox: asyncio.Queue[Sequence[Event]] = asyncio.Queue()

    async def run(self, cluster: ClusterConfig, cache_bytes: int = CACHE_BYTES, shared: Sequence[Path] = ()) -> None:
        """Every node must see the paths in `shared`."""
        if self._lineup.done:
            return
        self._placement = Placement(self._lineup, cluster.max_containers)
        order = order_for(self._environment, self._tasks.values(), cache_bytes, shared)
        actors_for = partial(self._actors_for, cluster.max_containers)
        pool = RayPool(self._runtimes, self._setting(), order, actors_for, self._inbox.put_nowait)
        async with pool.running(cluster):
            building = asyncio.create_task(self._build_all())
            try:
                await self._dispatch(pool, building)
            finally:
                building.cancel()
                await asyncio.gather(building, return_exceptions=True)

    def _actors_for(self, max_containers: int | None, resources: Resources, all_resources: Sequence[Resources]) -> int:
        """Each has a share of a model's concurrency, and needs at least one request."""
        all_cpus = sum(each.cpus for each in all_resources)
        slots = share_of(max_containers, resources, all_cpus) if max_containers else SMALLEST.times_in(resources)
        limits = [each.max_concurrency for each in self._client.policies if isinstance(each, ModelConfig)]
        return min(
            [math.ceil(slots / SLOTS_PER_ACTOR), *(max(most // len(all_resources), 1) for most in limits if most)]
        )

    async def _dispatch(self, pool: RayPool, building: asyncio.Task[None]) -> None:
        placement = self._placement
        try:
            while not self._lineup.done:
                if building.done():
                    building.result()
                for node, taken in placement.place().items():
                    pool.submit(node, [self._client.work(each, self._stages[each.spec.task]) for each in taken])
                pool.show_running(placement.running)
                self._client.tick(placement, self._slow_builds())
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK):
                        self._handle(await self._inbox.get())
                self._handle_waiting()  # So the busier the driver is, the more each round of placing does.
        except (asyncio.CancelledError, MachineError):
            with suppress(LlenvsError):
                self._handle_waiting()
            raise

    def _slow_builds(self) -> list[str]:
        return [task.name for task, began in self._building.items() if time.monotonic() - began > _LOOK_UP_SECONDS]

    def _handle_waiting(self) -> None:
        while not self._inbox.empty():
            self._handle(self._inbox.get_nowait())

    def _handle(self, events: Sequence[Event]) -> None:
        for event in events:
            match event:
                case Saved():
                    self._client.saved(event)
                case Joined(node_id, resources):
                    self._placement.join(node_id, resources)
                case Left(node_id):
                    self._placement.leave(node_id)
                case Finished(rollout, retry):
                    self._placement.release(rollout.spec.rollout_id)
                    if self._lineup.finish(rollout.spec.rollout_id, retry, rollout.error):
                        self._client.finished(rollout)
                case Spent(tokens):
                    self._client.spent(tokens)
                case Notice(message):
                    self._client.note(message)
                case Fatal(error):
                    raise error

    async def _build_all(self) -> None:
        """Tasks open one by one as their images are ready, while Ray starts, policies are checked and others run."""
        sharing: dict[str, list[Task]] = defaultdict(list)
        for key in self._lineup.unfinished_tasks():
            sharing[self._tasks[key].image.identity].append(self._tasks[key])
        groups = iter(sharing.values())

        async def builder() -> None:
            for group in groups:
                await self._build(group)

        try:
            async with asyncio.TaskGroup() as builders:
                for policy in {each.model_dump_json(): each for each in self._client.policies}.values():
                    builders.create_task(check_policy(policy))
                for _ in range(_BUILDS_AT_ONCE):
                    builders.create_task(builder())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _build(self, tasks: list[Task]) -> None:
        failures: dict[str, RolloutError] = {}  # An image that does not build is tried once.
        for task in tasks:
            params = self._environment.params_for(*task.names)
            runtime = self._runtimes[kind := params.environment_type]
            self._building[task.key] = time.monotonic()
            try:
                if kind in failures:
                    raise failures[kind]
                try:
                    await _past_suspensions(partial(runtime.image, task.image))
                except RolloutError as error:
                    failures[kind] = error
                    raise
                prepared = await _past_suspensions(
                    partial(prepare_task, runtime, task, params, self._environment.reward_key)
                )
            except RolloutError as error:
                self._client.give_up(task.key, error)
            else:
                self._stages[task.key] = await self._client.prepare(prepared)
                self._placement.open(task.key, Requirements.of(task, prepared.peak_containers))
            del self._building[task.key]
            self._inbox.put_nowait([])

    def _setting(self) -> Setting:
        names = {
            *self._environment.params.pass_env,
            *(name for each in self._client.policies for name in each.variables),
        }
        for task_step in (task_step for task in self._tasks.values() for task_step in task.steps):
            names.update(name for name, _ in get_required_host_vars(task_step.verifier.env))
        return Setting.with_variables(names)


async def _past_suspensions[T](build: Callable[[], Awaitable[T]]) -> T:
    """A build that fails across a suspension may only have run out of time, and is tried again."""
    while True:
        mark = suspended_so_far()
        try:
            return await build()
        except RolloutError:
            if not await suspended_since(mark):
                raise


def order_for(environment: EnvironmentConfig, tasks: Iterable[Task], cache_bytes: int, shared: Sequence[Path]) -> Order:
    """What another node is to open."""
    tasks, fixed = list(tasks), {"tasks": None, "image_store": environment.params.shared_images}
    params = [environment.params_for(*task.names).model_copy(update=fixed) for task in tasks]
    folders = [task.harbor.paths.task_dir for task in tasks]
    return Order({each.environment_type: each for each in params}, cache_bytes, [*shared, *folders])
