"""Batches of rollouts from saved states, on the scheduler and the actors that jobs use."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

from pydantic import Field

from llenvs_ray.actors import cluster
from llenvs_ray.actors.messages import Work
from llenvs_ray.api.blocking import wait
from llenvs_ray.api.environment import HarborEnvironment, harbor_restore, harbor_snapshot_restore
from llenvs_ray.api.holding import close_with, shared, shared_runtime
from llenvs_ray.api.restore_fn import RestoreFn, Restorer
from llenvs_ray.api.saved import snapshot_of, task_of
from llenvs_ray.api.state import Action, State
from llenvs_ray.api.trajectory import Trajectory, trajectory
from llenvs_ray.api.transitions import action_as_text, checkpoint_of
from llenvs_ray.core.config import ClusterConfig
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.ids import digest
from llenvs_ray.core.jobfile import validated
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.policy_config import PolicyConfig
from llenvs_ray.core.records import Rollout, RolloutSpec, SavedState
from llenvs_ray.core.sections import Count, Section
from llenvs_ray.env.policy import Decision
from llenvs_ray.runtimes.registry import is_own
from llenvs_ray.scheduler.batch import Batch, Request
from llenvs_ray.scheduler.driver import Driver

_SAMPLING = ("temperature", "top_p", "max_tokens")
"""A policy without a model takes these, and has no use for them."""


class _Arguments(Section):
    backend: PolicyConfig
    seed: int = Field(strict=True)
    batch_size: Count | None = None


class TrajectoryRunner:
    """Starts an embedded Ray with its first batch, unless the program is on one, and keeps it until it is closed."""

    def __init__(
        self,
        environment: HarborEnvironment,
        backend: Mapping[str, Any],
        sampling_params: Mapping[str, Any] | None = None,
        *,
        env_factory: Callable[[], HarborEnvironment] | None = None,
        restore_fn: RestoreFn | None = None,
        seed: int = 0,
    ) -> None:
        """`backend` is a job file's `policy`. `env_factory` is called once, for the tasks and settings of rollouts."""
        env = env_factory() if env_factory else environment
        if not isinstance(env, HarborEnvironment) or not (restore_fn is None or callable(restore_fn)):
            raise JobError("A runner takes an environment from get_environment(), and a function as `restore_fn`.")
        if not isinstance(backend, Mapping) or not isinstance(sampling_params, Mapping | None):
            raise JobError('`backend` looks like {"type": "oracle"}, and `sampling_params` like {"temperature": 0.7}.')
        unused = () if backend.get("type") in ("openai", "terminus-2") else _SAMPLING
        sampling = {key: value for key, value in (sampling_params or {}).items() if key not in unused}
        self._arguments = {"backend": {**backend, **sampling}, "seed": seed}
        self._policy = validated(_Arguments, self._arguments, "The call to TrajectoryRunner()").backend
        self._tasks, self._config, self._store = env._tasks, env._config, env._store
        self._count_unfaithful = env._count_unfaithful
        if why := self._policy.why_unfit(self._config.params):
            raise JobError(f"The backend does not fit the environment: {why}.")
        self._restore_fn, self._seed, self._batches = restore_fn, seed, itertools.count()
        self._resources = ExitStack()
        close_with(self, self._resources.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run_batch_from_states(self, states: Sequence[State], batch_size: int | None = None) -> list[Trajectory]:
        """One rollout from each state, in order. `batch_size` caps the live containers."""
        return self._run([(state, None) for state in states], batch_size)

    def run_batch_from_state_actions(
        self, states: Sequence[State], actions: Sequence[Action], batch_size: int | None = None
    ) -> list[Trajectory]:
        """The like, with each rollout's first action given."""
        if len(states) != len(actions):
            raise JobError(f"Each state needs one action, but there are {len(states)} and {len(actions)}.")
        forced = [action_as_text(action, self._config.params) for action in actions]
        return self._run(list(zip(states, forced, strict=True)), batch_size)

    def close(self) -> None:
        self._resources.close()

    def _run(self, inputs: list[tuple[State, tuple[str, str | None] | None]], size: int | None) -> list[Trajectory]:
        size = validated(_Arguments, self._arguments | {"batch_size": size}, "The batch").batch_size
        params, number = self._config.params, next(self._batches)
        requests = [self._request(state, forced, number, index) for index, (state, forced) in enumerate(inputs)]
        if not requests:
            return []
        batch = Batch(requests, self._policy)
        tasks = [self._tasks[index] for index in {state.hidden.task_index for state, _ in inputs}]
        for task in tasks:
            if refusal := task.refusal(own_runtime=is_own(params)):
                batch.give_up(task.key, refusal)
        # Taken before the last batch's hold is let go, so that Ray stays up.
        with self._resources.pop_all():
            runtime = self._resources.enter_context(shared_runtime(params))
            self._resources.enter_context(shared("ray", partial(_ray, params)))
        wait(
            Driver(batch, {params.environment_type: runtime}, self._config, tasks).run(
                ClusterConfig(max_containers=size)
            )
        )
        states, rollouts = [state for state, _ in inputs], [batch.results[index] for index in range(len(inputs))]
        rollouts = rollouts if self._count_unfaithful else _with_disputes_spread(states, rollouts)
        return [trajectory(state, rollout, params) for state, rollout in zip(states, rollouts, strict=True)]

    def _request(self, state: State, forced: tuple[str, str | None] | None, batch: int, index: int) -> Request:
        params, function, policy_id = self._config.params, self._restore_fn, self._policy.policy_id
        task, root = task_of(state, self._tasks, params), params.snapshot_artifact_root
        checkpoint, store = checkpoint_of(state).by_replay(), self._store
        if function is harbor_snapshot_restore or (function is None and state.hidden.snapshot_ref and root):
            checkpoint, store = snapshot_of(state, root)
        state_id = digest("state", task.key, state.hidden.trajectory)
        start = SavedState(state_id, task.key, "", len(state.hidden.turns), None, checkpoint)
        spec = RolloutSpec(
            digest("runner", self._seed, batch, index, state_id, policy_id), task.key, policy_id, index, start
        )
        is_users = function not in (None, harbor_restore, harbor_snapshot_restore)
        work = partial(
            Work,
            spec=spec,
            policy=self._policy,
            store=store,
            start=start,
            prefix=state.hidden.turns,
            save_by=params.state_capture_mode,
            probes=params.runtime_probing,
            fresh_budget=not is_users,
            count_unfaithful=self._count_unfaithful,
            forced=forced and Decision(*forced),
            restorer=Restorer(function, state) if function and is_users else None,
        )
        return Request(spec, work)


def _with_disputes_spread(states: Sequence[State], rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Replays of a state without a fingerprint can agree by chance. So if one of them differs, none of them counts."""
    keys = [digest(s.hidden.task_index, [(turn.action, turn.observation) for turn in s.hidden.turns]) for s in states]
    disputes = {
        key: rollout
        for key, state, rollout in zip(keys, states, rollouts, strict=True)
        if not state.hidden.fingerprint and rollout.restore and rollout.restore.faithful is False
    }
    return [disputes.get(key, rollout) for key, rollout in zip(keys, rollouts, strict=True)]


@contextmanager
def _ray(params: EnvParams) -> Iterator[None]:
    """Ray's files are in a runtime's folder, and its processes end with the thread that started them."""
    with shared_runtime(params) as runtime:
        started = wait(asyncio.to_thread(cluster.connect, ClusterConfig(), runtime.short_folder))
        try:
            yield
        finally:
            if started:
                cluster.disconnect()
