"""Values, kept up to date as branches finish.

A value takes a state's rollouts in index order, up to the first unfinished one. Taking all finished ones would give
quick rollouts, which are often the failed ones, extra weight in a partial run.
"""

from dataclasses import dataclass, field

from llenvs_ray.core.records import SavedState
from llenvs_ray.dataset.intervals import interval
from llenvs_ray.dataset.tables import Row, place_columns


@dataclass(slots=True)
class _Tally:
    state: SavedState
    n: int = 0
    errors: int = 0
    unfaithful: int = 0
    left_out: int = 0
    total: float = 0
    bounded: bool = True
    early: dict[int, tuple[float | None, bool | None]] = field(default_factory=dict)
    """Outcomes that wait for a rollout with a lower index."""

    @property
    def taken(self) -> int:
        return self.n + self.errors + self.left_out


class Values:
    def __init__(self, policy_id: str, n_planned: int, count_unfaithful: bool = False) -> None:
        self._policy_id, self._n_planned, self._count_unfaithful = policy_id, n_planned, count_unfaithful
        self._tallies: dict[str, _Tally] = {}

    def add_state(self, state: SavedState) -> None:
        self._tallies[state.state_id] = _Tally(state)

    def add_outcome(self, state_id: str, index: int, reward: float | None, faithful: bool | None) -> None:
        tally = self._tallies[state_id]
        tally.early[index] = reward, faithful
        while tally.taken in tally.early:
            reward, faithful = tally.early.pop(tally.taken)
            tally.unfaithful += reward is not None and faithful is False
            if reward is None:
                tally.errors += 1
            elif faithful is False and not self._count_unfaithful:
                tally.left_out += 1
            else:
                tally.n += 1
                tally.total += reward
                tally.bounded &= 0 <= reward <= 1

    def rows(self) -> list[Row]:
        tallies = sorted(self._tallies.values(), key=lambda t: (t.state.task, t.state.rollout_id, t.state.step))
        return [self._row(tally) for tally in tallies]

    def _row(self, tally: _Tally) -> Row:
        # Outside [0, 1] nothing is known of the rewards that were not seen, so there are no bounds.
        low, high = interval(tally.total, tally.n) if tally.n and tally.bounded else (None, None)
        has_range = tally.taken and tally.bounded
        return place_columns(tally.state) | {
            "policy_id": self._policy_id,
            "n_planned": self._n_planned,
            "n": tally.n,
            "n_errors": tally.errors,
            "n_unfaithful": tally.unfaithful,
            "value": tally.total / tally.n if tally.n else None,
            "ci_low": low,
            "ci_high": high,
            "value_low": tally.total / tally.taken if has_range else None,
            "value_high": (tally.total + tally.errors + tally.left_out) / tally.taken if has_range else None,
        }
