"""From the rewards of a task's parts to the outcome of an episode."""

from collections.abc import Sequence
from dataclasses import dataclass

from harbor.models.task.config import MultiStepRewardStrategy

from llenvs_ray.core.errors import VerifierError
from llenvs_ray.sandbox.prepared_task import PreparedTask

type Rewards = dict[str, float]


@dataclass(frozen=True)
class Grade:
    reward: float | None
    """None where grading is off."""
    rewards: Rewards | None = None
    output: str | None = None
    by_task_step: dict[str, Rewards | None] | None = None


def outcome(prepared: PreparedTask, graded: Sequence[Rewards | None], output: str | None, *, cut_short: bool) -> Grade:
    """A part with None counts as 0, and so do those that an episode which was `cut_short` did not reach."""
    task = prepared.task
    by_task_step = {
        task_step.name: found for task_step, found in zip(task.steps, graded, strict=False) if task_step.name
    } or None
    counted = [*graded, *[None] * (len(task.steps) - len(graded) if cut_short else 0)]
    if takes_last(prepared):
        counted = counted[-1:]
    if all(found is None for found in counted):
        return Grade(0.0, None, output, by_task_step)
    keys = dict.fromkeys(key for found in counted for key in found or ())
    rewards = {key: sum((found or {}).get(key, 0) for found in counted) / len(counted) for key in keys}
    if (reward := chosen(prepared, rewards)) is None:
        message = f"The verifier of {task.key.name} gave the rewards {list(rewards)}, and none is"
        advice = "Name the outcome in `environment.reward_key`."
        raise VerifierError(f"{message} `{prepared.reward_key or 'reward'}`. {advice}", output, rewards)
    return Grade(reward, rewards, output, by_task_step)


def is_usable(prepared: PreparedTask, rewards: Rewards | None) -> bool:
    """Whether a part's rewards give it an outcome. In a task of several parts, another part may have the key."""
    return rewards is not None and (len(prepared.task.steps) > 1 or chosen(prepared, rewards) is not None)


def takes_last(prepared: PreparedTask) -> bool:
    return prepared.task.harbor.config.multi_step_reward_strategy is MultiStepRewardStrategy.FINAL


def chosen(prepared: PreparedTask, rewards: Rewards | None) -> float | None:
    return reward_under(prepared.reward_key, rewards or {})


def reward_under(key: str | None, rewards: Rewards) -> float | None:
    """The outcome among a verifier's rewards, for a job with this `reward_key`."""
    return rewards.get(key or (next(iter(rewards)) if len(rewards) == 1 else "reward"))
