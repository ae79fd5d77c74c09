"""A dataset's trajectories with their tasks, for the commands that take them up without running a job."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.records import SavedState, Turn
from llenvs_ray.dataset import tables
from llenvs_ray.dataset.folder import Folder
from llenvs_ray.dataset.images import StoredImages
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.sandbox.prepared_task import PreparedTask, prepare_task
from llenvs_ray.tasks.catalog import Catalog
from llenvs_ray.tasks.task import Task


@dataclass(frozen=True)
class SavedTrajectory:
    task: Task
    states: list[SavedState]
    turns: list[Turn]

    async def prepared(self, job: Job, runtimes: dict[str, Runtime]) -> PreparedTask:
        params = job.environment.params_for(*self.task.names)
        prepared = await prepare_task(runtimes[params.environment_type], self.task, params, job.environment.reward_key)
        return await StoredImages(job.output, self.states).as_saved(prepared)


def saved_states(job: Job) -> list[SavedState]:
    return sorted(
        map(tables.state_from, Folder(job.output).read("states")), key=lambda s: (s.task, s.rollout_id, s.step)
    )


def trajectories_of(job: Job, catalog: Catalog, states: Collection[SavedState]) -> list[SavedTrajectory]:
    """`states` are whole trajectories, in order. Those of a task that the job leaves out are passed over."""
    tasks, grouped = {task.key: task for task in catalog.tasks}, defaultdict(list)
    fitting, names = {state.task.name for state in states if state.task in tasks}, {key.name for key in tasks}
    for state in states:
        if state.task in tasks:
            grouped[state.rollout_id].append(state)
        elif state.task.name in names - fitting:
            raise JobError(f"Task {state.task.name} was edited after its states were saved. Undo that, or exclude it.")
    turns = Folder(job.output).read_prefixes(grouped.keys())
    return [SavedTrajectory(tasks[own[0].task], own, turns.get(name, [])) for name, own in grouped.items()]
