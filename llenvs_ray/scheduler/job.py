"""Runs one job: its plan through the driver, and the results into its dataset."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace

from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.records import TaskKey
from llenvs_ray.dataset.writer import Dataset, open_dataset
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import is_own, open_runtime
from llenvs_ray.sandbox.additions import setup_script
from llenvs_ray.scheduler.client import JobClient, Observer
from llenvs_ray.scheduler.driver import Driver
from llenvs_ray.scheduler.import_replay import replay_imports
from llenvs_ray.scheduler.methods import check_method
from llenvs_ray.scheduler.screening import screen
from llenvs_ray.tasks.catalog import Catalog, load_catalog


async def run_job(job: Job, observer: Observer, retry: Collection[str] | None = None) -> bool:
    """Run or resume a job. True if every planned rollout is now stored with status `ok`.

    With `retry`, error rows of those causes, or of any where it is empty, are played again.
    """
    catalog = await runnable_tasks(job)
    with open_runtimes(job, catalog) as runtimes:
        for runtime in runtimes.values():
            check_method(job, runtime, observer.note)
        with open_dataset(job, catalog, retry) as dataset:
            if retry is not None:
                observer.note(f"Error rows to play again: {dataset.n_retried}")
            if dataset.resumed:
                observer.note(f"Resuming: {dataset.n_rollouts} rollouts are already stored.")
            absences = await replay_imports(job, runtimes, catalog.tasks, dataset, observer)
            set_aside = await _set_aside(job, runtimes, catalog, dataset, observer)
            catalog = replace(catalog, tasks=tuple(task for task in catalog.tasks if task.key not in set_aside))
            reasons = {key.name: why for key, why in set_aside.items()} | absences.reasons
            client = JobClient(job, catalog, dataset, observer, reasons)
            try:
                for task, error in catalog.broken.items():
                    client.give_up(task, error)
                client.check_tokens()
                driver = Driver(client, runtimes, job.environment, catalog.tasks)
                await driver.run(job.cluster, job.snapshots.cache_bytes, [job.output])
            finally:
                client.conclude()
            if job.snapshots.keep == "needed" and not client.lineup.left:
                dataset.store.keep_only(())
            return not (dataset.errors or absences.fail_the_run) and dataset.n_rollouts == client.lineup.total


async def _set_aside(
    job: Job, runtimes: dict[str, Runtime], catalog: Catalog, dataset: Dataset, observer: Observer
) -> dict[TaskKey, str]:
    """A task is tried once for a dataset, and not at all if it has been played."""
    if not (faults := job.environment.set_aside):
        return {}
    findings, fresh = dataset.screenings(), [task for task in catalog.tasks if task.key not in dataset.worked_on]
    if untried := [task for task in fresh if task.key not in findings]:
        observer.note(f"Trying the oracle, and doing nothing, on {len(untried)} tasks.")
        found = await screen(job, runtimes, untried, observer.note)
        findings |= {key: asdict(finding) for key, finding in found.items() if finding.verdict != "untried"}
        dataset.store_screenings(findings)
    verdicts = {task.key: findings.get(task.key, {}).get("verdict") for task in fresh}
    set_aside = {key: str(verdict) for key, verdict in verdicts.items() if verdict in faults}
    for key, verdict in set_aside.items():
        observer.note(f"Setting {key.name} aside: {verdict}.")
    if len(set_aside) == len(catalog.tasks):
        raise JobError(f"Every task is set aside. `llenvs-ray validate` and {job.output}/screening.json say why.")
    return set_aside


async def runnable_tasks(job: Job) -> Catalog:
    environment = job.environment
    environment.params.check_hooks()
    setup_script(environment.params)
    catalog = await load_catalog(environment)
    for kind, patterns in environment.runtimes.items():
        is_own(environment.params.model_copy(update={"environment_type": kind}))
        if not catalog.broken and all(environment.params_for(*t.names).environment_type != kind for t in catalog.tasks):
            raise JobError(f"`environment.runtimes.{kind}` is for {', '.join(patterns)}, but no task has such a name.")
    return catalog.runnable(lambda task: is_own(environment.params_for(*task.names))).copied(environment.params)


@contextmanager
def open_runtimes(job: Job, catalog: Catalog) -> Iterator[dict[str, Runtime]]:
    """Those that the tasks need, by `environment_type`."""
    wanted = {p.environment_type: p for p in (job.environment.params_for(*task.names) for task in catalog.tasks)}
    with ExitStack() as stack:
        yield {kind: stack.enter_context(open_runtime(p, job.snapshots.cache_bytes)) for kind, p in wanted.items()}
