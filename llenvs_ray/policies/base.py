"""A policy keeps nothing between calls: all that it may know of a rollout is in the `View`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from llenvs_ray.core.config import EnvParams
from llenvs_ray.core.records import Turn
from llenvs_ray.tasks.task import Task


@dataclass(frozen=True)
class View:
    task: Task
    params: EnvParams
    turns: Sequence[Turn]
    """The whole episode so far, with a branch's prefix."""
    start: int
    """The step at which this rollout began."""
    seed: int
    """Particular to this rollout and this turn."""


@dataclass(frozen=True)
class Decision:
    action: str
    reply: str | None = None
    """The model's whole reply, where the action is only a part of it."""


class Policy(Protocol):
    async def act(self, view: View) -> Decision: ...
