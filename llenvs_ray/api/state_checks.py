"""Checks that a saved state belongs where it is to be restored, and finds its snapshot."""

from collections.abc import Mapping
from pathlib import Path

from llenvs_ray.api.state import State
from llenvs_ray.api.transitions import checkpoint_of
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.states import Checkpoint
from llenvs_ray.env.episode import SaveOptions
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.tasks.task import Task


def task_of(state: State, tasks: Mapping[int, Task], params: EnvParams) -> Task:
    """Return the state's task. Raises `JobError` if the state cannot be restored with these tasks and settings."""
    if not isinstance(state, State):
        raise JobError(f"A state comes from reset(), step() or State.from_json(), but got {state!r:.200}.")
    hidden, task = state.hidden, tasks.get(state.hidden.task_index)
    if task is None or task.key.name != hidden.task_name:
        found = task.key.name if task else "missing"
        problem = f"task {hidden.task_index} of this environment is {found}. Load the tasks that it was saved with"
    elif task.key.checksum != hidden.task_checksum:
        problem = "the task was edited after it was saved"
    elif hidden.mode != params.mode:
        problem = f"it was played in {hidden.mode}, and this environment is in {params.mode}"
    elif state.metadata.is_terminal:
        problem = "it ended its episode. Restore an earlier one"
    elif hidden.episode_step >= params.max_steps:
        problem = f"`max_steps` is {params.max_steps}, which leaves it no step"
    elif hidden.trajectory != tuple(turn.action for turn in hidden.turns if not turn.invalid_action):
        problem = "its `trajectory` is not the one that was played"
    else:
        return task
    raise JobError(f"Cannot restore step {hidden.episode_step} of {hidden.task_name}: {problem}.")


def store_at(artifact_root: Path | str) -> SnapshotStore:
    """An artifact root is laid out like a job's output folder."""
    return SnapshotStore(Path(artifact_root).expanduser().resolve() / "snapshots")


def snapshot_of(state: State, artifact_root: Path | str | None) -> tuple[Checkpoint, SnapshotStore]:
    if not (ref := state.hidden.snapshot_ref):
        why = state.metadata.info.get("snapshot_error") or "it was played without a `state_capture_mode` that takes one"
        raise JobError(f"The state has no snapshot: {why}. harbor_restore() replays it.")
    if artifact_root is None:
        raise JobError("Say where the snapshots are, in `artifact_root` or the environment's `snapshot_artifact_root`.")
    if not (store := store_at(artifact_root)).has(ref.snapshot_id):
        raise JobError(f"{artifact_root} does not have the state's snapshot. Give the root that it was saved under.")
    return checkpoint_of(state), store


def save_options_for(params: EnvParams) -> SaveOptions | None:
    """Return how an environment or a runner saves its states. By default it saves none, so a step costs no probe."""
    if params.state_capture_mode == "replay":
        return SaveOptions(None, "replay") if params.runtime_probing else None
    if params.snapshot_artifact_root is None:
        raise JobError(
            f"`state_capture_mode` {params.state_capture_mode} needs a `snapshot_artifact_root` to write to."
        )
    store = store_at(params.snapshot_artifact_root)
    try:
        store.blobs.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"Cannot write to {error.filename}: {error.strerror}. Check `snapshot_artifact_root`.") from None
    return SaveOptions(store, params.state_capture_mode)
