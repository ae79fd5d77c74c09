"""Chooses the trajectories and branches that a report shows. Those with a drop in value come first."""

import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from llenvs_ray.core.records import Turn
from llenvs_ray.core.rows import Row
from llenvs_ray.dataset.reader import Reader
from llenvs_ray.report.statistics import ValueDrop

MAX_TRAJECTORIES, MAX_BRANCHES = 120, 3000


@dataclass
class ShownTrajectory:
    """A trajectory, with everything that the report shows about it. The dictionaries are keyed by step."""

    rollout_id: str
    task_name: str
    drops: list[ValueDrop]
    row: Row | None = None
    """The trajectory's row in `rollouts`, or None while it is unfinished."""
    turns: list[Turn] = field(default_factory=list)
    values: dict[int, Row] = field(default_factory=dict)
    q_values: dict[int, list[Row]] = field(default_factory=lambda: defaultdict(list))
    n_branches: Counter[int] = field(default_factory=Counter)
    """How many branches start at each step."""

    def is_in_drop(self, step: int) -> bool:
        """Whether this step's action lies within one of the trajectory's drops in value."""
        return any(each.row["step"] <= step < each.next_step for each in self.drops)


def choose_trajectories(reader: Reader, drops: Sequence[ValueDrop]) -> tuple[dict[str, ShownTrajectory], int]:
    """Return the trajectories to show, by rollout id, and the total number of trajectories.

    After those with a drop comes each task's first trajectory, then each task's second, and so on.
    """
    tasks, count_by_task, drops_by_rollout = {}, Counter[str](), defaultdict(list)
    for state in reader.rows("states", ("rollout_id", "task_name", "step")):
        if state["step"] == 0:
            tasks[state["rollout_id"]] = state["task_name"]
    rank_in_task = {}
    for rollout_id in sorted(tasks):
        count_by_task[tasks[rollout_id]] += 1
        rank_in_task[rollout_id] = count_by_task[tasks[rollout_id]]
    for drop in drops:
        drops_by_rollout[drop.row["rollout_id"]].append(drop)
    order = list(dict.fromkeys([*drops_by_rollout, *sorted(tasks, key=lambda each: (rank_in_task[each], tasks[each]))]))
    chosen = {each: ShownTrajectory(each, tasks[each], drops_by_rollout[each]) for each in order[:MAX_TRAJECTORIES]}
    # A pool can have values of several policies for one trajectory. Those of the one that came last are shown.
    policy_of = {
        row["rollout_id"]: row["policy_id"] for name in ("q_values", "values") for row in reader.rows(name, only=chosen)
    }
    for row in reader.rows("values", only=chosen):
        if row["policy_id"] == policy_of[row["rollout_id"]]:
            chosen[row["rollout_id"]].values[row["step"]] = row
    for row in reader.rows("q_values", only=chosen):
        if row["policy_id"] == policy_of[row["rollout_id"]]:
            chosen[row["rollout_id"]].q_values[row["step"]].append(row)
    for row in reader.rows("rollouts", only=chosen):
        chosen[row["rollout_id"]].row = row
    for rollout_id, turns in reader.turns(chosen).items():
        chosen[rollout_id].turns = turns
    return chosen, len(tasks)


def choose_branches(reader: Reader, trajectories: dict[str, ShownTrajectory]) -> list[str]:
    """Return the ids of the branches to show, and fill in each trajectory's `n_branches`.

    Up to two branches from each state near a drop come first, then each state's first branch, then its second, and so
    on.
    """
    best: list[tuple[bool, int, str]] = []
    for row in reader.rows("rollouts", ("rollout_id", "parent_rollout_id", "first_step", "rollout_index")):
        if parent := trajectories.get(row["parent_rollout_id"]):
            parent.n_branches[step := row["first_step"]] += 1
            is_near_drop = row["rollout_index"] < 2 and (parent.is_in_drop(step) or parent.is_in_drop(step - 1))
            add = heapq.heappush if len(best) < MAX_BRANCHES else heapq.heappushpop
            add(best, (is_near_drop, -row["rollout_index"], row["rollout_id"]))
    return [rollout_id for *_, rollout_id in sorted(best, reverse=True)]


def command_of(turn: Turn) -> str:
    """Return a turn's action as a person would have typed it."""
    if turn.action_type == "keystrokes":
        action = json.loads(turn.action)
        typed = "".join(command["keystrokes"] for command in action["commands"]).rstrip("\n")
        return typed or ("(submit)" if action["submit"] else "(no keys)")
    return turn.action
