"""`reset`, `step` and `fork` over one episode at a time. Needs no Ray."""

import asyncio
import operator
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from llenvs_ray.api.blocking import wait
from llenvs_ray.api.holding import close_with, shared_runtime
from llenvs_ray.api.rewards import extra_rewards, step_result
from llenvs_ray.api.saved import snapshot_of, store_for_captures, task_of
from llenvs_ray.api.state import Action, State, StepResult
from llenvs_ray.api.transitions import (
    action_as_text,
    checkpoint_of,
    first_state,
    next_state_of,
    with_checkpoint,
    with_info,
)
from llenvs_ray.core.errors import HookError, JobError, UnfaithfulRestoreError
from llenvs_ray.core.params import EnvironmentConfig
from llenvs_ray.env.episode import Episode
from llenvs_ray.env.signals import tool_signals
from llenvs_ray.restore.forking import fork
from llenvs_ray.restore.restoring import refusal, restore
from llenvs_ray.restore.saving import last_look, save
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.launchers.apptainer.checkpoints import CheckpointFiles
from llenvs_ray.runtimes.registry import is_own
from llenvs_ray.sandbox.prepared_task import IDLE, PreparedTask, prepare_task
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.task import Task

MAX_FORKS = 1000
_NO_REWARD = (
    'So its episode gets no reward. Save states with state_capture_mode="auto", under gVisor if they have running '
    "processes and CRIU cannot dump here, or pass count_unfaithful=True to get_environment()."
)


class Held:
    """What an environment must give back. Apart from it, so that this can happen once the environment is dropped."""

    def __init__(self, runtime: Runtime | None = None, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """An actor lends its runtime and its loop."""
        self.runtime, self.loop = runtime, loop
        self.resources = ExitStack()
        self.episode: Episode | None = None

    def end_episode(self) -> None:
        episode, self.episode = self.episode, None
        if episode:
            wait(episode.sandbox.close(), self.loop)

    def close(self) -> None:
        with self.resources:
            self.runtime = None
            self.end_episode()


class HarborEnvironment:
    """Close it, or use it in a `with` block. Its container also goes when it is dropped, or the program ends."""

    pure_step = False

    def __init__(
        self,
        tasks: Mapping[int, Task],
        config: EnvironmentConfig,
        held: Held | None = None,
        *,
        count_unfaithful: bool = False,
    ) -> None:
        self._tasks, self._config, self._params = tasks, config, config.params
        self._count_unfaithful = count_unfaithful
        self._refusal: UnfaithfulRestoreError | None = None
        """Why the running episode can get no reward."""
        self._store = store_for_captures(config.params)
        self._state: State | None = None
        self._held = held or Held()
        if held is None:
            close_with(self, self._held.close)

    def __len__(self) -> int:
        return len(self._tasks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def state(self) -> State:
        """The newest state."""
        if self._state is None:
            raise JobError("The environment is in no state. Call reset(), or restore one.")
        return self._state

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[State, dict[str, Any]]:
        """Start task `options["task_index"]`, 0 by default, in a fresh container. Tasks have no use for `seed`."""
        index = (options or {}).get("task_index", 0)
        is_index = hasattr(index, "__index__") and not isinstance(index, bool) and operator.index(index) in self._tasks
        if not is_index or set(options or ()) - {"task_index"}:
            raise JobError(f"The only option is `task_index`, from 0 to {len(self) - 1}, but got {options}.")
        prepared = self._clear_for(self._tasks[operator.index(index)])
        self._held.episode = episode = Episode(wait(Sandbox.start(prepared), self._held.loop))
        self._state = self._captured(episode, first_state(prepared.task, self._params))
        return self._state, self._state.metadata.info

    def step(self, state: State, action: Action) -> StepResult:
        """Act in the newest state. The last step grades, and raises `LlenvsError` if there can be no reward."""
        episode, current, loop = self._live(state), self.state, self._held.loop
        text, reply = action_as_text(action, self._params)
        self._state = None  # Where the step fails, nobody knows what state the container is in.
        try:
            turn = wait(episode.step(text, reply), loop)
        except HookError:  # The extractor's, before anything ran.
            self._state = current
            raise
        if episode.stop_reason:
            try:
                if self._refusal and self._params.verify:
                    raise self._refusal
                checkpoint = wait(last_look(episode), loop)
                grade = wait(episode.grade(), loop)
            finally:
                self._held.end_episode()
            ended = next_state_of(current, turn, (episode.stop_reason, grade))
            self._state = with_checkpoint(ended, checkpoint, self._params) if checkpoint else ended
        else:
            self._state = self._captured(episode, next_state_of(current, turn))
        with episode.clock.paused():
            signals = tool_signals(episode.turns, len(episode.turns) - 1) if self._params.tool_mode else []
            return step_result(self._state, signals + extra_rewards(self._params, current, action, self._state))

    def fork(self, n: int = 1) -> list["HarborEnvironment"]:
        """Independent live copies of the newest state, with the steps and the time that it has left."""
        if isinstance(n, bool) or not isinstance(n, int) or not 0 <= n <= MAX_FORKS:
            raise JobError(f"fork() takes a number of copies from 0 to {MAX_FORKS}, but got {n!r}.")
        episodes = wait(fork(self._live(self._state), n, self._store), self._held.loop)
        copies = [
            HarborEnvironment(self._tasks, self._config, count_unfaithful=self._count_unfaithful) for _ in episodes
        ]
        for copy, episode in zip(copies, episodes, strict=True):
            copy._runtime()
            copy._take_up(episode, self.state)
        return copies

    def export_checkpoint(self, path: Path | str) -> None:
        """Under Apptainer, write all of the container's files to a tar archive."""
        wait(self._apptainer().export_checkpoint(Path(path).resolve()), self._held.loop)

    def restore_checkpoint(self, path: Path | str) -> None:
        """Restart the container on such an archive. Its processes and its shell end, and the episode goes on."""
        start = partial(self._apptainer().restore_checkpoint, Path(path).resolve(), IDLE)
        wait(self._live(self._state).sandbox.restart(start), self._held.loop)

    def close(self) -> None:
        self._state = None
        self._held.close()

    def _live(self, state: State | None) -> Episode:
        if self._held.episode is None or self._state is None:
            raise JobError(
                "No episode is running: it has ended, failed or not begun. Call reset(), or restore a state."
            )
        if not isinstance(state, State) or state.hidden != self._state.hidden:
            raise JobError(
                "This state is stale, and a container only moves forward. Step the newest state, or restore."
            )
        return self._held.episode

    def _apptainer(self) -> CheckpointFiles:
        if not (files := CheckpointFiles.of(self._live(self._state).sandbox.container)):
            raise JobError("Only apptainer-hpc has checkpoint files. `state_capture_mode` saves states on any runtime.")
        return files

    def _runtime(self) -> Runtime:
        held = self._held
        held.runtime = held.runtime or held.resources.enter_context(shared_runtime(self._params))
        return held.runtime

    def _clear_for(self, task: Task) -> PreparedTask:
        """The running episode only ends once it is sure that the task can start."""
        if unfit := task.refusal(own_runtime=is_own(self._params)):
            raise unfit
        prepared = wait(prepare_task(self._runtime(), task, self._params, self._config.reward_key), self._held.loop)
        mode = self._params.state_capture_mode
        if mode.startswith("snapshot") and (why := prepared.why_no_snapshot(memory=mode == "snapshot_exact")):
            raise JobError(f"`state_capture_mode` {mode} cannot work for {task.key.name} here: {why}. Use auto.")
        self._state = self._refusal = None
        self._held.end_episode()
        return prepared

    def _captured(self, episode: Episode, state: State) -> State:
        if not (self._store or self._params.runtime_probing):
            return state
        checkpoint = wait(save(episode, self._store, self._params.state_capture_mode), self._held.loop)
        return with_checkpoint(state, checkpoint, self._params)

    def _take_up(self, episode: Episode, state: State) -> State:
        way = episode.restored
        assert way is not None
        self._held.episode = episode
        self._state = with_info(
            state, restore_method=way.method, restore_faithful=way.faithful, restore_reason=way.reason
        )
        if not way.faithful:
            doubt = refusal(state.hidden.task_name, len(episode.turns), way)
            if not self._count_unfaithful:
                self._refusal = doubt = UnfaithfulRestoreError(f"{doubt} {_NO_REWARD}")
                episode.trial.takes_process_rewards = False
            warnings.warn(str(doubt), stacklevel=3)
        return self._state


def harbor_restore(env: HarborEnvironment, state: State) -> State:
    """Bring `env` to `state` by replay, with a fresh time budget."""
    prepared = env._clear_for(task_of(state, env._tasks, env._params))
    episode = wait(restore(prepared, checkpoint_of(state).by_replay(), state.hidden.turns, None), env._held.loop)
    episode.renew_budget()
    return env._take_up(episode, state)


def harbor_snapshot_restore(env: HarborEnvironment, state: State, artifact_root: Path | str | None = None) -> State:
    """Bring `env` to `state` from its snapshot, with a fresh time budget. A damaged snapshot falls back to replay."""
    task = task_of(state, env._tasks, env._params)
    checkpoint, store = snapshot_of(state, artifact_root or env._params.snapshot_artifact_root)
    episode = wait(restore(env._clear_for(task), checkpoint, state.hidden.turns, store), env._held.loop)
    if (way := episode.restored) and way.method != checkpoint.restore.method:
        warnings.warn(f"The snapshot cannot be used, so the state was replayed: {way.reason}.", stacklevel=2)
    episode.renew_budget()
    return env._take_up(episode, state)
