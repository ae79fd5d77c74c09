"""`reset` and `step` over one container at a time. Needs no Ray."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from llenvs_ray.core.config import EnvironmentConfig
from llenvs_ray.core.errors import JobError
from llenvs_ray.env.blocking import wait
from llenvs_ray.env.episode import Episode
from llenvs_ray.env.state import (
    Action,
    HarborHidden,
    Observation,
    ObservationContent,
    Rewards,
    State,
    StateMetadata,
    StepResult,
)
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import RUNTIMES
from llenvs_ray.shell.sandbox import Sandbox, Stage
from llenvs_ray.tasks.task import Task


class HarborEnvironment:
    """Close it, or use it in a `with` block. Its container is also removed when the program ends, however it ends."""

    def __init__(self, tasks: tuple[Task, ...], config: EnvironmentConfig) -> None:
        self._tasks = tasks
        self._config = config
        self._resources = ExitStack()
        self._runtime: Runtime | None = None
        self._episode: Episode | None = None
        self._current: State | None = None

    def __len__(self) -> int:
        return len(self._tasks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(self, *, options: Mapping[str, Any] | None = None) -> tuple[State, dict[str, Any]]:
        """Start task `options["task_index"]`, 0 by default, in a fresh container."""
        index = (options or {}).get("task_index", 0)
        if not isinstance(index, int) or not 0 <= index < len(self) or set(options or ()) - {"task_index"}:
            raise JobError(f"The only option is `task_index`, from 0 to {len(self) - 1}, but got {options}.")
        self._end_episode()
        task, params = self._tasks[index], self._config.params
        self._runtime = self._runtime or self._resources.enter_context(RUNTIMES[params.environment_type]())
        stage = Stage(self._runtime, task, wait(self._runtime.image(task.image)), params, self._config.reward_key)
        self._episode = Episode(wait(Sandbox.start(stage)))
        hidden = HarborHidden(
            task_index=index,
            task_name=task.key.name,
            instruction=task.instruction,
            difficulty=task.difficulty,
            recommended_timeout_sec=task.harbor.config.agent.timeout_sec,
        )
        observation = Observation(task.instruction, ObservationContent(task.instruction))
        self._current = State(observation, hidden, StateMetadata(0, False, _info(hidden)))
        return self._current, _info(hidden)

    def step(self, state: State, action: Action) -> StepResult:
        """Act in the newest state. The last step grades, and raises `LlenvsError` if the verifier gives no reward."""
        episode = self._episode
        if episode is None or state != self._current:
            raise JobError("A container only moves forward. Step the newest state of an episode, or call reset().")
        if not isinstance(action, Action) or not isinstance(action.text, str):
            raise JobError(f'An action looks like Action(text="ls"), but got {action!r}.')
        self._current = None  # Where the step fails, nobody knows what state the container is in.
        turn = wait(episode.step(action.text))
        hidden = replace(
            state.hidden,
            episode_step=len(episode.turns),
            last_action=turn.action,
            trajectory=(*state.hidden.trajectory, turn.action),
        )
        info: dict[str, Any] = _info(hidden) | {"exit_code": turn.exit_code}
        reward = 0.0
        if ending := episode.stop_reason:
            try:
                grade = wait(episode.grade())
            finally:
                self._end_episode()
            reward = grade.reward
            info |= {"stop_reason": ending, "reward": reward, "rewards": grade.rewards, "verifier_output": grade.output}
        said = ({"role": "assistant", "content": turn.action}, {"role": "user", "content": turn.observation})
        observation = Observation(
            hidden.instruction, ObservationContent(turn.observation), state.observation.messages + said
        )
        self._current = State(observation, hidden, StateMetadata(hidden.episode_step, bool(ending), info))
        terminated = ending in ("submitted", "container_destroyed")
        truncated = bool(ending) and not terminated
        return StepResult(self._current, Rewards(reward), terminated, truncated, info)

    def close(self) -> None:
        with self._resources:
            self._runtime = None
            self._end_episode()

    def _end_episode(self) -> None:
        episode, self._episode = self._episode, None
        if episode:
            wait(episode.sandbox.close())


def _info(hidden: HarborHidden) -> dict[str, Any]:
    names = ("task_index", "task_name", "difficulty", "recommended_timeout_sec")
    return {name: getattr(hidden, name) for name in names}
