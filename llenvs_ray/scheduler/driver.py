"""Drives one job: builds images, keeps every slot busy, and hands what comes back to the dataset."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from harbor.utils.env import get_required_host_vars

from llenvs_ray.actors.messages import Event, Fatal, Finished, Saved, Work, failure
from llenvs_ray.actors.pool import RayPool
from llenvs_ray.core.config import Job, OpenAIConfig
from llenvs_ray.core.errors import JobError, LlenvsError, RolloutError
from llenvs_ray.core.records import Rollout, TaskKey
from llenvs_ray.dataset.writer import Dataset, open_dataset
from llenvs_ray.restore.trial import why_no_snapshot
from llenvs_ray.runtimes.base import Image, Runtime
from llenvs_ray.runtimes.registry import RUNTIMES
from llenvs_ray.scheduler.plan import Assignment, Plan
from llenvs_ray.scheduler.sizing import default_capacity
from llenvs_ray.shell.sandbox import Stage
from llenvs_ray.tasks.catalog import Catalog, load_catalog
from llenvs_ray.tasks.task import Task

_BUILDS_AT_ONCE = 2
_TICK = 0.25


class Observer(Protocol):
    def note(self, message: str) -> None: ...

    def finished(self, rollout: Rollout) -> None: ...

    def progress(self, *, stored: int, known: int, running: int, errors: int) -> None: ...


async def run_job(job: Job, observer: Observer) -> bool:
    """Run or resume a job. True if every planned rollout is now stored with status `ok`."""
    catalog = await load_catalog(job.environment)
    with RUNTIMES[job.environment.params.environment_type]() as runtime:
        _check_method(job, runtime, observer)
        with open_dataset(job, catalog) as dataset:
            return await Driver(job, catalog, runtime, dataset, observer).run()


class Driver:
    def __init__(self, job: Job, catalog: Catalog, runtime: Runtime, dataset: Dataset, observer: Observer) -> None:
        self._job, self._catalog, self._runtime, self._dataset = job, catalog, runtime, dataset
        self._observer = observer
        tasks = [*(task.key for task in catalog.tasks), *catalog.broken]
        self._plan = Plan(job, tasks, dataset.earlier_states, dataset.earlier_rollouts, dataset.prefixes)
        self._stages: dict[TaskKey, Stage] = {}
        self._inbox: asyncio.Queue[Sequence[Event]] = asyncio.Queue()
        self._proof: asyncio.Task[str | None] | None = None

    async def run(self) -> bool:
        if self._dataset.n_rollouts or self._dataset.earlier_states:
            self._observer.note(f"Resuming: {self._dataset.n_rollouts} rollouts are already stored.")
        for task, error in self._catalog.broken.items():
            self._give_up(task, error)
        if not self._plan.done:
            capacity = self._job.cluster.max_containers or default_capacity(self._catalog.tasks)
            pool = RayPool(self._runtime, self._dataset.store, _environ(self._job, self._catalog), capacity)
            async with pool.running(self._job.cluster.address, self._inbox.put_nowait):
                building = asyncio.create_task(self._build_all())
                try:
                    await self._dispatch(pool, building)
                finally:
                    building.cancel()
                    await asyncio.gather(building, return_exceptions=True)
        self._report()
        return not self._dataset.errors and self._dataset.n_rollouts == self._plan.total

    async def _dispatch(self, pool: RayPool, building: asyncio.Task[None]) -> None:
        try:
            while not self._plan.done:
                if building.done():
                    building.result()
                pool.submit([self._work(assignment) for assignment in self._plan.take(pool.free)])
                self._dataset.flush_if_due()
                self._report()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK):
                        self._handle(await self._inbox.get())
        except asyncio.CancelledError:
            with suppress(LlenvsError):
                while not self._inbox.empty():
                    self._handle(self._inbox.get_nowait())
            raise

    def _handle(self, events: Sequence[Event]) -> None:
        for event in events:
            match event:
                case Saved(state, turn):
                    self._dataset.add_state(state, turn)
                    self._plan.saved(state, turn)
                case Finished(rollout, retry):
                    if self._plan.finish(rollout.planned.rollout_id, retry):
                        self._dataset.add_rollout(rollout)
                        self._observer.finished(rollout)
                case Fatal(error):
                    raise error

    def _work(self, assignment: Assignment) -> Work:
        job, planned = self._job, assignment.planned
        policy, stage = job.branch_policy if planned.state else job.policy, self._stages[planned.task]
        return Work(planned, stage, policy, job.branch, assignment.start, assignment.prefix, assignment.attempt)

    def _report(self) -> None:
        dataset, plan = self._dataset, self._plan
        self._observer.progress(
            stored=dataset.n_rollouts, known=plan.total, running=plan.running, errors=dataset.errors.total()
        )

    async def _build_all(self) -> None:
        """Tasks open one by one as their images are ready, while Ray starts and other tasks run."""
        tasks = {task.key: task for task in self._catalog.tasks}
        sharing: dict[str, list[Task]] = defaultdict(list)
        for key in self._plan.unfinished_tasks():
            sharing[tasks[key].image.identity].append(tasks[key])
        groups = iter(sharing.values())

        async def builder() -> None:
            for group in groups:
                await self._build(group)
                self._inbox.put_nowait([])

        try:
            async with asyncio.TaskGroup() as builders:
                for _ in range(_BUILDS_AT_ONCE):
                    builders.create_task(builder())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _build(self, tasks: list[Task]) -> None:
        try:
            image = await self._runtime.image(tasks[0].image)
        except RolloutError as error:
            for task in tasks:
                self._give_up(task.key, error)
            return
        await self._prove_method(image)
        environment = self._job.environment
        for task in tasks:
            self._stages[task.key] = Stage(self._runtime, task, image, environment.params, environment.reward_key)
            self._plan.open(task.key)

    async def _prove_method(self, image: Image) -> None:
        """A job that insists on exact snapshots gets one real dump and restore before any work."""
        if self._job.branch and self._job.branch.restore == "snapshot_exact":
            self._proof = self._proof or asyncio.create_task(why_no_snapshot(self._runtime, image, memory=True))
            if why := await self._proof:
                raise _refusal("snapshot_exact", why)

    def _give_up(self, task: TaskKey, error: RolloutError) -> None:
        self._dataset.add_unstarted([failure(planned, error).rollout for planned in self._plan.abandon(task)])
        self._observer.note(f"Skipping {task.name}. {error}")


def _check_method(job: Job, runtime: Runtime, observer: Observer) -> None:
    match job.branch.restore if job.branch else None:
        case "snapshot_fs" if why := runtime.why_no_layers:
            raise _refusal("snapshot_fs", why)
        case "snapshot_exact" if why := runtime.why_no_memory:
            raise _refusal("snapshot_exact", why)
        case "auto" if why := runtime.why_no_layers:
            observer.note(f"No snapshots here ({why}): every state is restored by replay.")
        case "auto" if why := runtime.why_no_memory:
            observer.note(f"No exact snapshots here ({why}): states with running processes are restored by replay.")


def _refusal(method: str, why: str) -> JobError:
    return JobError(f"`branch.restore: {method}` cannot work here: {why}. Use `auto`, which falls back to replay.")


def _environ(job: Job, catalog: Catalog) -> dict[str, str]:
    """The variables that actors need. On a cluster that was already running, they inherit none of ours."""
    names = {"HOME"} | {p.api_key_env for p in (job.policy, job.branch_policy) if isinstance(p, OpenAIConfig)}
    for task in catalog.tasks:
        names.update(name for name, _ in get_required_host_vars(task.harbor.config.verifier.env))
    return {name: os.environ[name] for name in names if name in os.environ}
