"""The user's own `restore_fn`, run in the actor that is to play the rollout."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from llenvs_ray.api.environment import HarborEnvironment, Held
from llenvs_ray.api.state import State
from llenvs_ray.core.errors import HookError, MachineError, RolloutError
from llenvs_ray.core.hooks import in_own_thread
from llenvs_ray.core.params import EnvironmentConfig
from llenvs_ray.env.episode import Episode
from llenvs_ray.sandbox.prepared_task import PreparedTask

type RestoreFn = Callable[[HarborEnvironment, State], object]


@dataclass(frozen=True)
class Restorer:
    function: RestoreFn
    state: State

    async def __call__(self, prepared: PreparedTask) -> Episode:
        held = Held(prepared.runtime, asyncio.get_running_loop())
        config = EnvironmentConfig(name=prepared.task.key.name, reward_key=prepared.reward_key, params=prepared.params)
        env, turns = HarborEnvironment({prepared.task.index: prepared.task}, config, held), self.state.hidden.turns
        try:
            await in_own_thread(lambda: self.function(env, self.state))
            if not held.episode or len(held.episode.turns) != len(turns):
                raise ValueError(f"it did not leave the environment at step {len(turns)}")
        except BaseException as error:
            if held.episode:
                await held.episode.sandbox.close()
            if isinstance(error, Exception) and not isinstance(error, RolloutError | MachineError):
                raise HookError(f"`restore_fn` failed: {error}") from error
            raise
        return held.episode
