"""What a policy hands to an episode."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from llenvs_ray.core.records import ModelCall, StopReason, Turn

type Agent = Callable[[Turn, float], Awaitable[tuple[Turn, StopReason]]]
"""Acts in the container by itself for at most so many seconds. Gives the turn with its outcome, and why it stopped."""


@dataclass(frozen=True)
class Decision:
    action: str
    reply: str | None = None
    """The model's whole reply, where the action is only a part of it."""
    literal: bool = False
    """The action is a command already, and passes no extractor."""
    keystrokes: bool = False
    complaint: str | None = None
    """Nothing is run, and the policy is told this."""
    calls: tuple[ModelCall, ...] = ()
    memory: str | None = None
    agent: Agent | None = None
    forced: bool = False

    @staticmethod
    def repeating(turn: Turn) -> "Decision":
        """Without the turn's requests, whose tokens were sampled in another rollout."""
        complaint = turn.observation if turn.invalid_action and not turn.tool_results else None
        typed = turn.action_type == "keystrokes"
        return Decision(turn.action, turn.reply, True, typed, complaint, memory=turn.memory)
