"""Runs the user's own `restore_fn` in the worker that is to play the rollout, and checks its result like a replay."""

import asyncio
import pickle
from collections.abc import Callable
from dataclasses import dataclass

from llenvs_ray.actors.transport import pickle_user_code
from llenvs_ray.api.environment import HarborEnvironment
from llenvs_ray.api.resources import EnvironmentResources
from llenvs_ray.api.state import State
from llenvs_ray.core.errors import HookError, MachineError, RolloutError
from llenvs_ray.core.hooks import in_own_thread
from llenvs_ray.core.params import EnvironmentConfig
from llenvs_ray.core.states import SavedState
from llenvs_ray.env.episode import Episode
from llenvs_ray.restore.restoring import check_replay
from llenvs_ray.sandbox.prepared_task import PreparedTask

type RestoreFn = Callable[[HarborEnvironment, State], object]


@dataclass(frozen=True)
class UserRestore:
    function: RestoreFn
    state: State

    async def __call__(self, prepared: PreparedTask, start: SavedState) -> Episode:
        resources = EnvironmentResources(prepared.runtime, asyncio.get_running_loop())
        config = EnvironmentConfig(name=prepared.task.key.name, reward_key=prepared.reward_key, params=prepared.params)
        env = HarborEnvironment({prepared.task.index: prepared.task}, config, resources)
        try:
            try:
                # Each rollout gets a copy, because the function may change what it holds.
                await in_own_thread(lambda: pickle.loads(pickle_user_code(self.function))(env, self.state))
                if not (episode := resources.episode) or len(episode.turns) != start.step:
                    raise ValueError(f"it did not leave the environment at step {start.step}")
            except (RolloutError, MachineError):
                raise
            except Exception as error:
                raise HookError(f"`restore_fn` failed: {error}") from error
            # If the function called one of the engine's own restores, the verdict on that one stands.
            if not (episode.restored and episode.turns == start.prefix):
                with episode.clock.paused():
                    episode.restored = await check_replay(episode.sandbox, episode.turns, start)
        except BaseException:
            resources.is_abandoned = True
            if resources.episode:
                await resources.episode.sandbox.close()
            raise
        episode.turns, episode.last_state, episode.refusal = start.prefix, start, None
        return episode
