"""Reads a finished or unfinished dataset, without changing it and without holding all its steps in memory."""

import json
import marshal
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import starmap
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from llenvs_ray.core.errors import JobError, MachineError
from llenvs_ray.core.records import TaskKey, Turn
from llenvs_ray.core.rows import Row
from llenvs_ray.core.states import SavedState
from llenvs_ray.dataset.folder import STATUS, DatasetFolder
from llenvs_ray.dataset.manifest import read_manifest
from llenvs_ray.dataset.parquet import batches
from llenvs_ray.dataset.tables import SCHEMAS, checkpoint_from, state_key_from, turn_from
from llenvs_ray.policies.conversation import Exchange, PromptFormat, exchanges
from llenvs_ray.policies.model.transport import Json

_NO_TOKENS: Row = dict.fromkeys(("prompt_token_ids", "completion_token_ids", "logprobs"))
_CODEC = pa.Codec("zstd", compression_level=1)


@dataclass(frozen=True)
class History:
    """One rollout with all its turns from step 0. For a branch, that includes the parent's turns before its state."""

    row: Row
    turns: list[Turn]
    instruction: str
    prompt_format: PromptFormat

    @cached_property
    def exchanges(self) -> list[Exchange]:
        return list(exchanges(self.prompt_format, self.instruction, self.turns))

    @property
    def messages(self) -> list[Json]:
        """The whole conversation. A new context follows the one that it replaced."""
        return [
            message
            for each in self.exchanges
            for message in (*(() if each.is_sliding_window else each.new_prompt), each.reply, *each.observations)
        ]

    def chose(self, step: int) -> bool:
        """Whether the policy chose this step's action in this rollout, so that it is neither inherited nor forced."""
        return step >= self.row["first_step"] and not self.turns[step].forced

    def prompt_at(self, step: int) -> list[Json]:
        """Return the messages that the policy was sent at this step."""
        start = next(number for number in range(step, -1, -1) if self.exchanges[number].new_prompt)
        between = self.exchanges[start:step]
        return [
            *self.exchanges[start].new_prompt,
            *(message for exchange in between for message in (exchange.reply, *exchange.observations)),
        ]


class Reader:
    """A view of the files that a dataset had committed when the reader was created."""

    def __init__(self, path: Path) -> None:
        self._folder = DatasetFolder(path)
        # A running job writes steps before the states and rollouts that refer to them. Listing the tables in the
        # opposite order ensures that no listed row refers to an unlisted one.
        order = sorted(SCHEMAS, key=lambda table: {"rollouts": 1, "states": 2, "steps": 3}.get(table, 0))
        self._files = {table: self._folder.committed(table, derived=True) for table in order}
        self.path, self.manifest = path, read_manifest(path)

    def table(self, name: str, columns: Sequence[str] | None = None) -> Any:
        """Read a whole table into memory, as an Arrow table."""
        if name not in SCHEMAS:
            raise JobError(f"A dataset has no table {name!r}. Its tables are {', '.join(SCHEMAS)}.")
        schema = SCHEMAS[name].empty_table().select(columns).schema if columns else SCHEMAS[name]
        return pa.Table.from_batches([batch for file in self._files[name] for batch in batches(file, columns)], schema)

    def rows(
        self, name: str, columns: Sequence[str] | None = None, only: Collection[str] | None = None
    ) -> Iterator[Row]:
        """Stream a table's rows. `only` keeps the rows of these rollout ids."""
        for file in self._files[name]:
            for batch in batches(file, columns, only):
                yield from batch.to_pylist()

    @property
    def state(self) -> str | None:
        """The state that the job last reported: `running`, `stopped` or `finished`."""
        return self._folder.read_json(STATUS).get("state")

    def turns(self, rollout_ids: Collection[str]) -> dict[str, list[Turn]]:
        """Return the stored turns of each of these rollouts. A branch's turns do not include its prefix."""
        turns = defaultdict(list)
        for row in sorted(self.rows("steps", None, rollout_ids), key=lambda row: row["step"]):
            turns[row["rollout_id"]].append(turn_from(row))
        return turns

    def saved_state(self, id_start: str) -> tuple[SavedState, Row]:
        """Return the one state whose id starts like this, with its ancestors, and its row."""
        chunks = (batch for file in self._files["states"] for batch in batches(file, ("state_id", "rollout_id")))
        found = [
            row for chunk in chunks for row in chunk.filter(pc.starts_with(chunk["state_id"], id_start)).to_pylist()
        ]
        if len(found) != 1:
            raise JobError(f"{len(found)} states have an id that starts with {id_start!r}. See {self.path}/states.")
        lineage = _with_ancestors([found[0]["rollout_id"]], self._forks())
        rows = {row["state_id"]: row for row in self.rows("states", None, lineage)}
        steps = {(row["rollout_id"], row["step"] + 1): row for row in self.rows("steps", None, lineage)}
        try:
            path, state = [rows[found[0]["state_id"]]], None
            while path[-1]["step"]:
                path.append(rows[path[-1]["parent_state_id"]])
            for row in reversed(path):
                turn = turn_from(steps[row["rollout_id"], row["step"]]) if state else None
                state = SavedState(state_key_from(row), state, turn, checkpoint_from(row))
        except KeyError:
            raise JobError(f"{self.path} lacks the history of state {id_start}. Put back a good copy.") from None
        assert state
        return state, path[0]

    def histories(self, only: Collection[str] | None = None, *, token_ids: bool = True) -> Iterator[History]:
        """Yield the history of each rollout whose id is in `only`, or of every rollout.

        The steps are first copied to a temporary SQLite file, so that they can be looked up without being held in
        memory. With `token_ids=False`, the turns have neither token ids nor logprobs, which take most of the time to
        read.
        """
        columns = None if token_ids else [name for name in SCHEMAS["steps"].names if name not in _NO_TOKENS]
        forks, needed = self._forks(), None
        if only is not None:
            needed = {
                *only,
                *_with_ancestors((row["parent_rollout_id"] for row in self.rows("rollouts", None, only)), forks),
            }
        try:
            with closing(sqlite3.connect("")) as spool:
                spool.execute("create table steps (id, step, turn, size, primary key (id, step) on conflict replace)")
                spool.executemany(
                    "insert into steps values (?, ?, ?, ?)", map(_to_spool_row, self.rows("steps", columns, needed))
                )

                @lru_cache(maxsize=16)
                def turns_of(rollout_id: str, end: int) -> list[Turn]:
                    query = "select turn, size from steps where id = ? and step < ? order by step"
                    return list(starmap(_from_spool_row, spool.execute(query, (rollout_id, end))))

                for row in self.rows("rollouts", None, only):
                    turns, parent = (
                        turns_of(row["rollout_id"], row["first_step"] + row["n_steps"]),
                        row["parent_rollout_id"],
                    )
                    missing = row["first_step"]
                    while missing and parent:
                        turns = (earlier := turns_of(parent, missing)) + turns
                        missing, parent = missing - len(earlier), forks.get(parent)
                    yield self._history(row, turns)
        except sqlite3.OperationalError as error:
            raise MachineError(f"Cannot write a temporary file: {error}. Set TMPDIR to a larger disk.") from None

    def _forks(self) -> dict[str, str]:
        """For each branch that saved states, return the rollout from which it started."""
        forks: dict[str, str] = {}
        for file in self._files["states"]:
            for batch in batches(file, ("rollout_id", "parent_rollout_id")):
                firsts = batch.filter(pc.not_equal(batch["rollout_id"], batch["parent_rollout_id"]))
                forks.update(zip(*firsts.to_pydict().values(), strict=True))
        return forks

    def _history(self, row: Row, turns: list[Turn]) -> History:
        if len(turns) != row["first_step"] + row["n_steps"]:
            raise JobError(f"{self.path / 'steps'} lacks steps of rollout {row['rollout_id']}. Put back a good copy.")
        instruction = self.manifest.instructions.get(TaskKey(row["task_name"], row["task_checksum"]), "")
        own_format = row["prompt_format"] and PromptFormat(**json.loads(row["prompt_format"]))
        return History(row, turns, instruction, own_format or self.manifest.prompt_formats[row["kind"]])


def _with_ancestors(rollout_ids: Iterable[str | None], forks: Mapping[str, str]) -> set[str]:
    found = set()
    for rollout_id in rollout_ids:
        while rollout_id and rollout_id not in found:
            found.add(rollout_id)
            rollout_id = forks.get(rollout_id)
    return found


def _to_spool_row(row: Row) -> tuple[str, int, bytes, int]:
    packed = marshal.dumps(row)
    return row["rollout_id"], row["step"], _CODEC.compress(packed, asbytes=True), len(packed)


def _from_spool_row(compressed: bytes, size: int) -> Turn:
    return turn_from(_NO_TOKENS | marshal.loads(_CODEC.decompress(compressed, size, asbytes=True)))
