"""What passes between a rollout and a caller that is itself the model."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prompt:
    step: int
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    context_ids: list[int] | None
    """The token ids of the conversation up to the end of an earlier reply, if they are known."""
    n_new_messages: int
    """How many of the last messages `context_ids` does not cover."""


@dataclass(frozen=True)
class Answer:
    message: dict[str, Any] | None
    """An assistant message in OpenAI's format, or None if the prompt does not fit into the caller's context."""
    prompt_ids: list[int] | None = None
    completion_ids: list[int] | None = None
    logprobs: list[float] | None = None
    finish_reason: str = "stop"
    revision: str | None = None


type AskCaller = Callable[[Prompt], Awaitable[Answer]]
