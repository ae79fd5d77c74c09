"""What a user should know before trusting a dataset's values. The closing summary, `status` and the report show it.

The tables are read a few columns and rows at a time, because there can be millions of rollouts.
"""

import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from llenvs_ray.core.config import Job
from llenvs_ray.dataset.folder import Folder
from llenvs_ray.dataset.manifest import read_manifest
from llenvs_ray.dataset.parquet import batches
from llenvs_ray.dataset.tables import Row

MAX_STATES, MAX_COMPARED = 100, 20_000
"""So many states without a value are listed for each cause, and about so many rollouts are compared with siblings."""
_PLACE = ("state_id", "task_name", "rollout_id", "step")
_REMEDIES = {
    "errors": "Mend what the errors name, and run the job again with `--retry-errors`.",
    "unclear_errors": "Read `error_message` and `verifier_output`. If the task is at fault, mend it and use a new "
    "`output`. `--retry-errors` plays those rollouts again, which biases the value if the policy was the cause.",
    "never_acted": "Give the policy more time (`branch.fresh_budget: true`) or a longer context, or leave such states "
    "out of `branch.states`. Use a new `output`.",
}
_USE_AUTO = "Collect again into a new `output` with `branch.restore: auto`, which takes snapshots that lose nothing."
_USE_EXACT = (
    "A state with running processes needs an exact snapshot: collect it as root with CRIU, or under gVisor through "
    "`environment.runtimes`. Or set `branch.count_unfaithful: true` and run the job again, to count rewards that may "
    "be another state's."
)
IDENTICAL_ADVICE = (
    "If the server ignores the temperature or the seed, they are not independent and the intervals are too narrow."
)


@dataclass
class Unvalued:
    """The states that have no value for one cause."""

    remedy: str
    count: int = 0
    states: list[Row] = field(default_factory=list)
    """The first of them, each with its `reason`."""


@dataclass
class Siblings:
    """Of a model's rollouts that share their start with another."""

    compared: int = 0
    identical: int = 0
    """Those whose replies are all the same as a sibling's."""
    uniform_states: int = 0
    """The starts from which all rollouts are the same."""
    is_sample: bool = False


@dataclass
class Health:
    states: int = 0
    """Those that have a value, or a reason why not."""
    without_value: dict[str, Unvalued] = field(default_factory=dict)
    stop_reasons: dict[str, int] = field(default_factory=dict)
    steps: int = 0
    ran_nothing: dict[str, int] = field(default_factory=dict)
    """Steps by `invalid` or `late`, and after a colon the model's `finish_reason`."""
    siblings: Siblings = field(default_factory=Siblings)
    counts_unchecked: bool = False
    """An earlier release derived the values, and counted restores that it had not checked."""

    @property
    def n_without_value(self) -> int:
        return sum(each.count for each in self.without_value.values())


def health_of(path: Path) -> Health:
    folder, health = Folder(path), Health()
    is_old = _add_states(health, folder, read_manifest(path).job)
    stop_reasons, unchecked = Counter[str](), 0
    for batch in _batches(folder, "rollouts", ("stop_reason", "restore_method", "restore_faithful")):
        stop_reasons += counts_in(batch["stop_reason"])
        unchecked += batch["restore_faithful"].null_count - batch["restore_method"].null_count
    health.stop_reasons, health.counts_unchecked = dict(stop_reasons.most_common()), is_old and unchecked > 0
    if _add_steps(health, folder):
        health.siblings = _compare_siblings(folder, math.ceil(stop_reasons.total() / MAX_COMPARED))
    return health


def counts_in(column: Any) -> Counter[Any]:
    return Counter({each["values"]: each["counts"] for each in column.drop_null().value_counts().to_pylist()})


def _batches(folder: Folder, table: str, columns: Sequence[str]) -> Iterator[Any]:
    for file in folder.committed(table, derived=True):
        yield from batches(file, columns)


def _add_states(health: Health, folder: Folder, job: Job) -> bool:
    """Returns whether the values are of format 1, which does not say why a state has none."""
    columns = (*_PLACE, "value", "n_errors", "n_unfaithful", "n_unclear", "no_value_cause", "no_value_reason")
    is_old = False
    for batch in _batches(folder, "values", columns):
        is_old |= batch["n_unclear"].null_count > 0
        health.states += len(batch) - batch["value"].null_count
        for row in batch.filter(batch["value"].is_null()).to_pylist():
            guess = "restore_unfaithful" if row["n_unfaithful"] else "errors" if row["n_errors"] else None
            if cause := row["no_value_cause"] or guess:  # Otherwise none of its rollouts has finished.
                found = health.without_value.setdefault(cause, Unvalued(_remedy(cause, job)))
                health.states, found.count = health.states + 1, found.count + 1
                if len(found.states) < MAX_STATES:
                    reason = row["no_value_reason"] or "See `error_message` and `restore_reason` in `rollouts`."
                    found.states.append({name: row[name] for name in _PLACE} | {"reason": reason})
    return is_old


def _remedy(cause: str, job: Job) -> str:
    if cause == "restore_unfaithful":
        return _USE_EXACT if job.restore == "auto" else f"{_USE_AUTO} {_USE_EXACT}"
    return _REMEDIES.get(cause, _REMEDIES["errors"])


def _add_steps(health: Health, folder: Folder) -> bool:
    """Returns whether a model chose any step. Only such a step has a list of `failures`, if an empty one."""
    ran_nothing, has_model = Counter[str](), False
    for batch in _batches(folder, "steps", ("invalid_action", "late", "finish_reason", "failures")):
        health.steps += len(batch)
        has_model |= batch["failures"].null_count < len(batch)
        for row in batch.filter(pc.or_(batch["invalid_action"], batch["late"])).to_pylist():
            kind = "late" if row["late"] else "invalid"
            ran_nothing[f"{kind}: {row['finish_reason']:.40}" if row["finish_reason"] else kind] += 1
    health.ran_nothing = dict(ran_nothing.most_common())
    return has_model


def _compare_siblings(folder: Folder, one_in: int) -> Siblings:
    """Of one start in `one_in`. A start is a state with an arm, or for collections the task."""
    starts: dict[str, str] = {}
    for batch in _batches(folder, "rollouts", ("rollout_id", "task_checksum", "state_id", "arm", "error")):
        for rollout_id, task, state, arm, error in zip(*batch.to_pydict().values(), strict=True):
            start = f"{state or task} {arm}"
            if not error and len(starts) < 2 * MAX_COMPARED and not zlib.crc32(start.encode()) % one_in:
                starts[rollout_id] = start
    said: dict[str, int] = defaultdict(int)
    columns = ("rollout_id", "step", "reply", "reasoning", "action", "action_type", "failures")
    for file in folder.committed("steps", derived=True):
        for batch in batches(file, columns, starts):
            for row in batch.filter(batch["failures"].is_valid()).to_pylist():
                said[row["rollout_id"]] ^= hash((row["step"], row["reply"], row["reasoning"], _without_ids(row)))
    families: dict[str, Counter[int]] = defaultdict(Counter)
    for rollout_id, replies in said.items():
        families[starts[rollout_id]][replies] += 1
    compared = [family for family in families.values() if family.total() > 1]
    return Siblings(
        compared=sum(family.total() for family in compared),
        identical=sum(count for family in compared for count in family.values() if count > 1),
        uniform_states=sum(len(family) == 1 for family in compared),
        is_sample=one_in > 1,
    )


def _without_ids(step: Row) -> str:
    """A server makes up a new id for each tool call, even in a reply that it repeats."""
    if step["action_type"] != "tool_calls":
        return str(step["action"])
    return repr([(call["name"], call["arguments"]) for call in json.loads(step["action"])])
