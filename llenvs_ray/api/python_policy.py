"""Runs the user's own class as a policy.

Each conversation gets a new instance. Whatever a branch should inherit must therefore be in the `memory` that `act`
is given.
"""

import inspect
import json
import pkgutil
import traceback
from dataclasses import replace
from functools import partial
from typing import Any

from llenvs_ray.api.state import Action, State
from llenvs_ray.api.transitions import action_as_text, first_state, next_state_of
from llenvs_ray.core.errors import JobError, PolicyError
from llenvs_ray.core.hooks import hook_name, in_own_thread
from llenvs_ray.core.policy_config import PythonConfig
from llenvs_ray.env.history import conversation_at
from llenvs_ray.env.policy import Decision, PolicyInput
from llenvs_ray.policies.decisions import read_memory
from llenvs_ray.tasks.variables import redacted

_KIND = "python"


def load_class(config: PythonConfig) -> Any:
    name = hook_name(config.import_path)
    try:
        found = pkgutil.resolve_name(name) if isinstance(config.import_path, str) else config.import_path
    except Exception as error:  # Importing runs the user's code.
        raise JobError(f"Cannot load the policy {name}: {error}. Write it as module:Class, on PYTHONPATH.") from error
    if not (isinstance(found, type) and callable(getattr(found, "act", None))):
        raise JobError(f"The policy {name} should be a class with a method `act`.")
    try:
        inspect.signature(found).bind(**config.kwargs)
    except TypeError as error:
        raise JobError(f"The policy's `kwargs` do not fit {name}: {error}.") from None
    return found


class PythonPolicy:
    """Plays a single rollout."""

    def __init__(self, config: PythonConfig) -> None:
        self._config = config
        self._instance: Any = None
        self._state: State | None = None

    async def act(self, policy_input: PolicyInput) -> Decision:
        own = policy_input.turns[conversation_at(policy_input.task, policy_input.turns)[1] :]
        kept: Any = next((found for turn in reversed(own) if (found := read_memory(turn, _KIND)) is not None), {})
        before, state = json.dumps({_KIND: kept}), self._state_at(policy_input)
        try:
            if self._instance is None or not own:
                with policy_input.clock.paused():
                    self._instance = await in_own_thread(lambda: load_class(self._config)(**self._config.kwargs))
            wanted = inspect.signature(self._instance.act).parameters
            offered = {
                name: value for name, value in {"seed": policy_input.seed, "memory": kept}.items() if name in wanted
            }
            answer = await in_own_thread(partial(self._instance.act, state, **offered))
            answer = await answer if inspect.isawaitable(answer) else answer
            action, reply = action_as_text(Action(answer) if isinstance(answer, str) else answer, policy_input.params)
            memory = json.dumps({_KIND: kept})
        except (Exception, SystemExit) as error:
            said = "".join(traceback.format_exception_only(error)).strip()
            place = traceback.extract_tb(error.__traceback__)[-1]
            name = hook_name(self._config.import_path)
            raise PolicyError(
                redacted(f"The policy {name} failed at {place.filename}:{place.lineno}: {said}")
            ) from error
        return Decision(action, reply, memory=None if memory == before else memory)

    def _state_at(self, policy_input: PolicyInput) -> State:
        """Build the newest state without the results of gradings, which the policy must not see."""
        state = self._state or first_state(policy_input.task, policy_input.params)
        for turn in policy_input.turns[len(state.hidden.turns) :]:
            state = next_state_of(state, replace(turn, check=None))
        self._state = state
        return state
