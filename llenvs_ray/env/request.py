"""A request is a piece of work in one task's containers. The pool places it on a node, and a worker there runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from llenvs_ray.core.errors import RolloutError
from llenvs_ray.core.policy_config import PolicyConfig
from llenvs_ray.core.states import SavedState
from llenvs_ray.env.caller import AskCaller
from llenvs_ray.env.policy import Policy
from llenvs_ray.env.weights import WeightsGate
from llenvs_ray.sandbox.prepared_task import PreparedTask


class AttemptContext(NamedTuple):
    """What a worker offers to one attempt at a request."""

    attempt: int
    """It counts from 1."""
    node_name: str
    policy_for: Callable[[PolicyConfig], Policy]
    on_state: Callable[[SavedState], None]
    on_tokens: Callable[[int | None], None]
    notify: Callable[[str], None]
    gate: WeightsGate
    ask_caller: AskCaller


class AttemptResult[R](NamedTuple):
    value: R
    error: str | None = None
    """The code of the `RolloutError` that ended the attempt."""
    retry: bool = False


@dataclass(frozen=True, kw_only=True)
class Request[R](ABC):
    SHARED_FIELDS: ClassVar[tuple[str, ...]] = ("prepared",)
    """Many requests have the same objects in these fields, so each object is sent to a worker only once."""

    prepared: PreparedTask
    start: SavedState | None = None
    """The state to start from. None is the task's beginning."""
    priority: tuple[int, int, str] = (0, 0, "")
    """Among the requests of one batch and task, the lowest runs first."""
    resumes: Literal["never", "from_last_state", "from_last_snapshot"] = "never"
    """Where a further attempt begins, if not at `start`. Only a faithful snapshot counts."""
    on_own_node: bool = False
    """Whether it must run on the caller's node, because it needs files that only that node has."""

    @property
    def containers(self) -> int:
        """The most containers that an attempt has at once."""
        return self.prepared.peak_containers

    @property
    def waits_for_caller(self) -> bool:
        """Whether a caller steps it. That caller may keep many open, and wait for one before it steps the others."""
        return False

    def next_start(self, last_state: SavedState | None) -> SavedState | None:
        """Return where to begin again after an attempt that got as far as `last_state`."""
        if self.resumes == "never":
            return self.start
        while self.resumes == "from_last_snapshot" and last_state and last_state is not self.start:
            if last_state.checkpoint.is_snapshot and last_state.checkpoint.restore.faithful:
                break
            last_state = last_state.parent
        return last_state

    @abstractmethod
    async def run(self, context: AttemptContext) -> AttemptResult[R]:
        """Make one attempt, and leave no container behind. Raises only an `LlenvsError` that no retry could mend."""

    @abstractmethod
    def failure(self, error: RolloutError, attempt: int) -> R:
        """Return the value that stands for an attempt which ended with this error."""

    def failed(self, error: RolloutError, attempt: int) -> AttemptResult[R]:
        return AttemptResult(self.failure(error, attempt), error.code, error.retry)
