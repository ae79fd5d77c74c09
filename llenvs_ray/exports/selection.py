"""Which rollouts an export takes, and why it leaves the others out."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from llenvs_ray.dataset.reader import History, Reader
from llenvs_ray.dataset.rekeying import rekeyed_rollout
from llenvs_ray.dataset.tables import Row, is_unfaithful
from llenvs_ray.exports.chat import Chat
from llenvs_ray.exports.estimates import estimates, never_acted

ERRORS, UNFAITHFUL, DIAGNOSTIC = "errors", "unfaithful", "diagnostic"


@dataclass
class Selection:
    reader: Reader
    include: Collection[str] = ()
    """The doubtful kinds of rollout that are wanted."""
    kind: str | None = None
    min_reward: float | None = None
    threshold: float = 0
    left_out: Counter[str] = field(default_factory=Counter)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.reader)

    def estimates(self, table: str) -> Iterator[Row]:
        return estimates(self.reader, table, count_unchecked=UNFAITHFUL in self.include)

    def histories(self, only: Collection[str] | None = None, *, token_ids: bool = True) -> Iterator[History]:
        job = self.reader.manifest.job
        for history in self.reader.histories(only, token_ids=token_ids):
            if job.source and history.row["kind"] == "collect":  # Format 1 copied it with its source's reward.
                history = replace(history, row=rekeyed_rollout(history.row, job.environment.reward_key))
            if self.kind in (None, history.row["kind"]) and not self.leaves_out(self._objection(history)):
                yield history

    def leaves_out(self, why: str | None) -> bool:
        self.left_out.update([why] if why else [])
        return bool(why)

    def doubt_in(self, estimate: Row) -> str | None:
        """What unwanted rollouts a value, or a Q-value, rests on."""
        branch = self.reader.manifest.job.branch
        counts_unfaithful = bool(branch and branch.count_unfaithful and estimate["n_unfaithful"])
        return self._unwanted({UNFAITHFUL: counts_unfaithful, DIAGNOSTIC: estimate["state_id"] in self._diagnosed})

    @cached_property
    def _diagnosed(self) -> set[str]:
        rows = self.reader.rows("rollouts", ("state_id", "diagnostic_feedback"))
        return {row["state_id"] for row in rows if row["diagnostic_feedback"]}

    @cached_property
    def _never_acted(self) -> set[str]:
        return never_acted(self.reader)

    def _objection(self, history: History) -> str | None:
        row, least = history.row, self.min_reward
        doubts = {ERRORS: bool(row["error"]), UNFAITHFUL: is_unfaithful(row), DIAGNOSTIC: row["diagnostic_feedback"]}
        if why := self._unwanted(doubts):
            return why
        if least is not None and (row["reward"] is None or row["reward"] < least):
            return f"without a reward of {least:g} or more"
        is_idle = row["n_steps"] == 1 and row["state_id"] and row["rollout_id"] in self._never_acted
        return "without an action" if is_idle or not row["n_steps"] else None

    def _unwanted(self, doubts: dict[str, bool]) -> str | None:
        found = (name for name, holds in doubts.items() if holds and name not in self.include)
        return next((f"{name} (see --include {name})" for name in found), None)
