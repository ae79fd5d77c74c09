"""A step's signals: the verifier's, the two that monitor tool calls, and the user's own."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from llenvs_ray.core.errors import HookError
from llenvs_ray.core.hooks import hook_name, in_own_thread, load_hook
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.records import RewardType, Signal, Turn
from llenvs_ray.env.state import Action, Rewards, State, StepResult
from llenvs_ray.env.transitions import Ending, action_of, after, first_state
from llenvs_ray.sandbox.actions.tool_calls import calls_in
from llenvs_ray.sandbox.prepared_task import PreparedTask

_TERMINATIONS = ("submitted", "container_destroyed", "grading_broken", "min_reward", "setup_failed")


def step_result(state: State, others: Iterable[Signal]) -> StepResult:
    """The step that led to `state`."""
    info, terminal = state.metadata.info, state.metadata.is_terminal
    kind = RewardType.OUTCOME if terminal else RewardType.STEP
    rewards = Rewards((Signal(name="harbor", reward=info.get("reward"), reward_type=kind), *others))
    terminated = info.get("stop_reason") in _TERMINATIONS
    return StepResult(state, rewards, terminated, terminal and not terminated, info)


def other_signals(params: EnvParams, state: State, action: Action, next_state: State) -> list[Signal]:
    """Runs the user's code, which may block."""
    signals = _monitoring(next_state.hidden.turns) if params.tool_mode else []
    for hook in params.extra_rewards:
        function = load_hook(hook, "extra_rewards", "compute")
        try:
            signal = getattr(function, "compute", function)(state, action, next_state)
            signals += [] if signal is None else [_checked(signal)]
        except Exception as error:
            raise HookError(f"The extra reward {hook_name(hook)} failed: {error}") from error
    return signals


async def rollout_signals(
    prepared: PreparedTask, turns: Sequence[Turn], start: int, ending: Ending
) -> list[tuple[int, Signal]]:
    """The other signals of a finished rollout's own steps."""

    def compute() -> list[tuple[int, Signal]]:
        state, found = first_state(prepared.task, prepared.params), []
        for step, turn in enumerate(turns):
            before, state = state, after(state, turn, ending if step == len(turns) - 1 else None)
            if step >= start:
                signals = other_signals(prepared.params, before, action_of(turn, prepared.params), state)
                found += [(step, signal) for signal in signals]
        return found

    return await in_own_thread(compute) if prepared.params.tool_mode or prepared.params.extra_rewards else []


def _checked(signal: object) -> Signal:
    if not isinstance(signal, Signal):
        raise TypeError(f"it gave {signal!r:.60}, which is neither a Signal nor None")
    reward, weight = None if signal.reward is None else float(signal.reward), float(signal.weight)
    if not math.isfinite((reward or 0) * weight):
        raise ValueError(f"its reward is {reward} and its weight {weight}")
    feedback = None if signal.feedback is None else str(signal.feedback)
    return replace(signal, name=str(signal.name), reward=reward, weight=weight, feedback=feedback)


def _monitoring(turns: Sequence[Turn]) -> list[Signal]:
    """The share of calls that were valid, and the share that repeat none of this step or the one before."""

    def made(turn: Turn) -> list[str]:
        return [json.dumps([call.name, call.arguments], sort_keys=True) for call in calls_in(turn.action)]

    calls, earlier = made(turns[-1]), made(turns[-2]) if len(turns) > 1 else []
    invalid = sum(result.status == "invalid" for result in turns[-1].tool_results)
    shares = {"tool_validity": len(calls) - invalid, "tool_efficiency": len(set(calls) - set(earlier))}
    return [Signal(name=name, reward=count / max(len(calls), 1), weight=0.0) for name, count in shares.items()]
