"""Combines the rewards of a task's steps into the outcome of an episode."""

from collections.abc import Sequence

from harbor.models.task.config import MultiStepRewardStrategy

from llenvs_ray.core.errors import VerifierError
from llenvs_ray.core.records import Grade, reward_under
from llenvs_ray.sandbox.prepared_task import PreparedTask


def episode_outcome(
    prepared: PreparedTask, graded: Sequence[dict[str, float] | None], output: str | None, *, cut_short: bool
) -> Grade:
    """`graded` has the rewards of each task step that the episode reached.

    A task step whose rewards are None counts as 0. If the episode was `cut_short`, so do those that it did not reach.
    """
    task = prepared.task
    by_task_step = {step.name: rewards for step, rewards in zip(task.steps, graded, strict=False) if step.name} or None
    counted = [*graded, *[None] * (len(task.steps) - len(graded) if cut_short else 0)]
    if counts_only_last_step(prepared):
        counted = counted[-1:]
    if all(rewards is None for rewards in counted):
        return Grade(0.0, output=output, by_task_step=by_task_step)
    keys = dict.fromkeys(key for rewards in counted for key in rewards or ())
    means = {key: sum((rewards or {}).get(key, 0) for rewards in counted) / len(counted) for key in keys}
    if (reward := reward_under(prepared.reward_key, means)) is None:
        message = f"The verifier of {task.key.name} gave the rewards {list(means)}, and none is"
        advice = "Name the outcome in `environment.reward_key`."
        raise VerifierError(f"{message} `{prepared.reward_key or 'reward'}`. {advice}", output, means)
    return Grade(reward, means, output=output, by_task_step=by_task_step)


def has_outcome(prepared: PreparedTask, rewards: dict[str, float] | None) -> bool:
    """Whether a task step's rewards can give an outcome. In a task of several steps, another may have the key."""
    if rewards is None:
        return False
    return len(prepared.task.steps) > 1 or reward_under(prepared.reward_key, rewards) is not None


def counts_only_last_step(prepared: PreparedTask) -> bool:
    return prepared.task.harbor.config.multi_step_reward_strategy is MultiStepRewardStrategy.FINAL
