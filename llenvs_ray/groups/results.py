"""What a caller gets back. The client's classes have the same fields."""

import json
from dataclasses import dataclass
from typing import Any, Literal, Self

from llenvs_ray.core.rows import Row
from llenvs_ray.dataset.reader import History
from llenvs_ray.env.caller import Prompt
from llenvs_ray.exports.tokens import samples_of


@dataclass(frozen=True)
class RolloutResult:
    rollout_id: str
    index: int
    """Its place in its group."""
    task: str
    status: Literal["ok", "error"]
    reward: float | None
    rewards: dict[str, float] | None
    stop_reason: str
    error: str | None
    error_message: str | None
    revision: str | None
    """The weights that chose its first action."""
    mixed_revisions: bool
    messages: list[dict[str, Any]]
    """The whole conversation, with that of the state at which it started."""
    state_ids: list[str]
    """The states in which it could act, from its start on."""
    samples: list[Row]
    """Its rows of the `tokens` export. There are none after an error, or without token ids."""

    @classmethod
    def of(cls, history: History, own_state_ids: list[str]) -> Self:
        row = history.row
        copied = ("rollout_id", "status", "reward", "stop_reason", "error", "error_message", "revision")
        return cls(
            **{name: row[name] for name in (*copied, "mixed_revisions")},
            index=row["rollout_index"],
            task=row["task_name"],
            rewards=json.loads(row["rewards"] or "null"),
            messages=history.messages,
            state_ids=[row["state_id"], *own_state_ids] if row["state_id"] else own_state_ids,
            samples=[] if row["error"] else samples_of(history),
        )


@dataclass(frozen=True)
class NumberedPrompt(Prompt):
    number: int
    """A reply names it. It differs from `step` after a branch's prefix, or a step that had to be played again."""


@dataclass(frozen=True)
class StartState:
    state_id: str
    task: str
    step: int
    pass_rate: float | None
    """Under the policy and revision that last played from it. None if none has."""
    n: int
