"""Runs one job: its plan through the driver, and the results into its dataset."""

import asyncio
from typing import Protocol

from llenvs_ray.actors.messages import Saved, Work, failure
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError, RolloutError
from llenvs_ray.core.records import Rollout, TaskKey
from llenvs_ray.dataset.writer import Dataset, open_dataset
from llenvs_ray.restore.trial import why_no_snapshot
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import is_own, open_runtime
from llenvs_ray.scheduler.driver import Driver
from llenvs_ray.scheduler.lineup import Assignment
from llenvs_ray.scheduler.plan import Plan
from llenvs_ray.shell.stage import Stage
from llenvs_ray.tasks.catalog import Catalog, load_catalog


class Observer(Protocol):
    def note(self, message: str) -> None: ...

    def finished(self, rollout: Rollout) -> None: ...

    def progress(self, *, stored: int, known: int, running: int, errors: int) -> None: ...


async def run_job(job: Job, observer: Observer) -> bool:
    """Run or resume a job. True if every planned rollout is now stored with status `ok`."""
    params = job.environment.params
    params.check_hooks()
    catalog = (await load_catalog(job.environment)).runnable(own_runtime=is_own(params))
    with open_runtime(params) as runtime:
        _check_method(job, runtime, observer)
        with open_dataset(job, catalog) as dataset:
            if dataset.n_rollouts or dataset.earlier_states:
                observer.note(f"Resuming: {dataset.n_rollouts} rollouts are already stored.")
            client = _JobClient(job, catalog, dataset, observer)
            for task, error in catalog.broken.items():
                client.give_up(task, error)
            await Driver(client, runtime, job.environment, catalog.tasks).run(job.cluster)
            client.tick()
            return not dataset.errors and dataset.n_rollouts == client.lineup.total


class _JobClient:
    def __init__(self, job: Job, catalog: Catalog, dataset: Dataset, observer: Observer) -> None:
        self._job, self._dataset, self._observer = job, dataset, observer
        tasks = [*(task.key for task in catalog.tasks), *catalog.broken]
        self.lineup = Plan(job, tasks, dataset.earlier_states, dataset.earlier_rollouts, dataset.prefixes)
        self.policies = (job.policy, job.branch_policy)
        self._proof: asyncio.Task[str | None] | None = None

    def work(self, assignment: Assignment, stage: Stage) -> Work:
        job, branch, is_branch = self._job, self._job.branch, bool(assignment.planned.state)
        return Work(
            planned=assignment.planned,
            attempt=assignment.attempt,
            stage=stage,
            policy=job.branch_policy if is_branch else job.policy,
            store=self._dataset.store,
            start=assignment.start,
            prefix=assignment.prefix,
            save_by="replay" if is_branch else job.restore,
            save_at=branch.states if branch and branch.states != "all" else None,
            fresh_budget=bool(is_branch and branch and branch.fresh_budget),
        )

    async def check(self, stage: Stage) -> None:
        """A job that insists on exact snapshots gets one real dump and restore before any work."""
        if self._job.restore == "snapshot_exact":
            self._proof = self._proof or asyncio.create_task(why_no_snapshot(stage.runtime, stage.image, memory=True))
            if why := await self._proof:
                raise _refusal("snapshot_exact", why)

    def give_up(self, task: TaskKey, error: RolloutError) -> None:
        fresh = [assignment.planned for assignment in self.lineup.abandon(task) if assignment.start is None]
        self._dataset.add_unstarted([failure(planned, error).rollout for planned in fresh])
        self._observer.note(f"Skipping {task.name}. {error}")

    def saved(self, event: Saved) -> None:
        self._dataset.add_state(event.state, event.turn)
        self.lineup.saved(event.state, event.turn)

    def finished(self, rollout: Rollout) -> None:
        self._dataset.add_rollout(rollout)
        self._observer.finished(rollout)

    def tick(self) -> None:
        dataset, plan = self._dataset, self.lineup
        dataset.flush_if_due()
        self._observer.progress(
            stored=dataset.n_rollouts, known=plan.total, running=plan.running, errors=dataset.errors.total()
        )


def _check_method(job: Job, runtime: Runtime, observer: Observer) -> None:
    match job.restore:
        case "snapshot_fs" if why := runtime.why_no_layers:
            raise _refusal("snapshot_fs", why)
        case "snapshot_exact" if why := runtime.why_no_memory:
            raise _refusal("snapshot_exact", why)
        case "auto" if why := runtime.why_no_layers:
            observer.note(f"No snapshots here ({why}): every state is restored by replay.")
        case "auto" if why := runtime.why_no_memory:
            observer.note(f"No exact snapshots here ({why}): states with running processes are restored by replay.")


def _refusal(method: str, why: str) -> JobError:
    return JobError(f"The restore method `{method}` cannot work here: {why}. Use `auto`, which falls back to replay.")
