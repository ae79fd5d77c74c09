"""What the workers and their nodes report to the pool. The pool gives each request a number, called its ticket."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llenvs_ray.core.allocation import Resources
from llenvs_ray.core.errors import LlenvsError, RolloutError
from llenvs_ray.core.states import SavedState
from llenvs_ray.env.caller import Prompt
from llenvs_ray.env.request import AttemptResult, Request


class Assignment(NamedTuple):
    """One attempt at a request, on its way to a worker."""

    ticket: int
    attempt: int
    request: Request[Any]


@dataclass
class StateSaved:
    ticket: int
    state: SavedState
    """It comes without its parent, which the pool has already."""


@dataclass
class TokensUsed:
    ticket: int
    tokens: int | None
    """None where the model server did not count them."""


@dataclass
class CallerAsked:
    """The attempt waits for the caller's answer."""

    ticket: int
    prompt: Prompt


@dataclass
class AttemptFinished:
    """The attempt is over and its containers are gone."""

    ticket: int
    result: AttemptResult[Any]


@dataclass
class AttemptLost:
    """The worker or the node died during the attempt."""

    ticket: int
    error: RolloutError


@dataclass
class AttemptCancelled:
    ticket: int


@dataclass
class RequestFailed:
    """The request can have no result until the user changes something, such as the model's name."""

    ticket: int
    error: LlenvsError


@dataclass
class Notice:
    """A message for the user."""

    message: str


@dataclass
class NodeJoined:
    node_id: str
    resources: Resources
    is_own: bool


@dataclass
class NodeLeft:
    """An `AttemptLost` follows for each attempt that ran there."""

    node_id: str


@dataclass
class ClusterFailed:
    """Nothing can run any more."""

    error: LlenvsError


type AttemptEnded = AttemptFinished | AttemptLost | AttemptCancelled | RequestFailed
type Event = StateSaved | TokensUsed | CallerAsked | AttemptEnded | Notice | NodeJoined | NodeLeft | ClusterFailed
type Emit = Callable[[Sequence[Event]], None]
