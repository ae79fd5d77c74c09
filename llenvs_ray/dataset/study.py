"""Which branches a trajectory is to have. That follows from the job and the stored rows, whatever their order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from llenvs_ray.core.branching import BranchConfig
from llenvs_ray.core.ids import digest
from llenvs_ray.core.records import CONFIRM, CONFIRM_TAKEN, GIVEN, SAMPLED, TAKEN, SavedState
from llenvs_ray.dataset.arms import Arm
from llenvs_ray.dataset.intervals import exceeds
from llenvs_ray.dataset.tables import Row

RISK = 0.05
"""That a trajectory of constant value gets any finding."""
_CONFIRMING = 2
"""Times `rollouts_per_state`, on either side of the step that a search has found."""


@dataclass(frozen=True)
class Search:
    result: Literal["running", "confirmed", "unconfirmed", "no_value", "no_rewards"]
    before: Arm | None = None
    after: Arm | None = None


class Study:
    def __init__(self, branch: BranchConfig | None, seed: int, want: Callable[[Arm], None]) -> None:
        """`want` is told of each arm that may have more rollouts to hand out."""
        self._branch, self._seed, self._want = branch, seed, want
        self.states: list[SavedState] = []
        self.arms: dict[tuple[int, str | None], Arm] = {}
        self.ending: tuple[float | None, int] | None = None
        """The trajectory's reward and its number of steps, once it is stored without an error."""
        self.search: Search | None = None

    def add_state(self, state: SavedState) -> None:
        """In the order of their steps."""
        self.states.append(state)
        if (branch := self._branch) and not branch.needs_finished_trajectory and state.step in branch.steps:
            self._open(branch, state)

    def add_rollout(self, row: Row) -> None:
        if not (branch := self._branch):
            return
        if row["state_id"]:
            arm = self._arm(branch, self.states[row["first_step"]], row["arm"])
            arm.add(row)
            if self.search:
                self.search = self._bisect(branch)
            elif arm.goal:
                self._sample(arm, branch.rollouts_per_state)
        elif not row["error"]:
            self.ending = row["reward"], row["n_steps"]
            if branch.needs_finished_trajectory and self._is_chosen(branch, row["reward"]):
                self._open_all(branch)

    def _is_chosen(self, branch: BranchConfig, reward: float | None) -> bool:
        wanted = "failed" if branch.search else branch.trajectories
        return wanted == "all" or (reward is not None and (reward >= 1) == (wanted == "passed"))

    def _open_all(self, branch: BranchConfig) -> None:
        if branch.search:
            self.search = self._bisect(branch)
            return
        states = [state for state in self.states if state.step in branch.steps]
        for state in sorted(states, key=lambda s: digest(self._seed, s.rollout_id, s.step))[: branch.sample]:
            self._open(branch, state)

    def _open(self, branch: BranchConfig, state: SavedState) -> None:
        actions = branch.actions
        names = [None, TAKEN] if actions.taken and self._acted_in(state) else [None]
        names += [f"{GIVEN}{number}" for number in range(len(actions.given))]
        names += [f"{SAMPLED}{number}" for number in range(actions.sampled)]
        for name in names:
            self._sample(self._arm(branch, state, name), branch.rollouts_per_state)

    def _acted_in(self, state: SavedState) -> bool:
        """A context overflow ends a trajectory without an action in its last state."""
        return self.ending is not None and state.step < self.ending[1]

    def _arm(self, branch: BranchConfig, state: SavedState, name: str | None) -> Arm:
        if (key := (state.step, name)) not in self.arms:
            self.arms[key] = Arm(branch, state, name)
        return self.arms[key]

    def _sample(self, arm: Arm, budget: int) -> bool:
        if not (is_complete := arm.advance(budget)):
            self._want(arm)
        return is_complete

    def _bisect(self, branch: BranchConfig) -> Search:
        """A state has kept its value if that is nearer to the first state's than to the trajectory's reward."""
        assert self.ending and self.ending[0] is not None
        reward, kept, lost, level = self.ending[0], -1, len(self.states), None
        while lost - kept > 1:
            step = 0 if level is None else (kept + lost) // 2
            if not self._sample(probe := self._arm(branch, self.states[step], None), branch.rollouts_per_state):
                return Search("running")
            if not (probe.has_value and probe.has_bounds):
                return Search("no_rewards")
            level = (probe.mean.value + reward) / 2 if level is None else level
            if level <= reward:
                return Search("no_value")
            kept, lost = (step, lost) if probe.mean.value >= level else (kept, step)
        return self._confirm(branch, self.states[kept])

    def _confirm(self, branch: BranchConfig, state: SavedState) -> Search:
        """The search chose this step for its noise too, so only fresh rollouts can speak for it."""
        if not self._acted_in(state):
            return Search("unconfirmed")
        before, is_last = self._arm(branch, state, CONFIRM), state is self.states[-1]
        after = self._arm(branch, *((state, CONFIRM_TAKEN) if is_last else (self.states[state.step + 1], CONFIRM)))
        are_complete = [self._sample(arm, _CONFIRMING * branch.rollouts_per_state) for arm in (before, after)]
        if not all(are_complete):
            return Search("running")
        are_valued = all(arm.has_value and arm.has_bounds for arm in (before, after))
        holds = are_valued and exceeds(before.mean, after.mean, RISK)
        return Search("confirmed" if holds else "unconfirmed", before, after)
