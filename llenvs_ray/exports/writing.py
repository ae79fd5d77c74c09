"""Streams a format's rows into files, which appear whole or not at all."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from llenvs_ray.core.errors import JobError
from llenvs_ray.core.files import new_output
from llenvs_ray.core.ids import digest
from llenvs_ray.dataset.tables import Row
from llenvs_ray.exports import atif, preference, sft, stepwise, tokens
from llenvs_ray.exports.selection import Selection

_BATCH_ROWS, _GROUP_BYTES = 16, 12 * 2**20


@dataclass(frozen=True)
class Format:
    rows: Callable[[Selection], Iterator[Row]]
    columns: Callable[[Selection], dict[str, Any]] | None = None
    """The types of its columns, for a format that is Parquet."""


FORMATS = {
    "atif": Format(atif.rows),
    "trl-stepwise": Format(stepwise.rows, stepwise.columns),
    "trl-preference": Format(preference.rows, preference.columns),
    "sft": Format(sft.rows, sft.columns),
    "tokens": Format(tokens.rows, tokens.columns),
}


def export(selection: Selection, name: str, output: Path, validation: float = 0) -> Counter[str]:
    """Returns the number of rows in each split. `validation` is its share of the tasks."""
    form, manifest = FORMATS[name], selection.reader.manifest
    held_out = _held_out({task.name for task in manifest.instructions}, validation, manifest.job.seed)
    is_file, splits = output.suffix == ".parquet", ["train", "validation"] if held_out else ["train"]
    if is_file and (held_out or not form.columns):
        raise JobError(f"This export has several files, so `--output` should name a folder, not {output.name}.")
    counts = Counter(dict.fromkeys(splits, 0))

    def split_of(row: Row) -> str:
        counts[split := splits[row["task_name"] in held_out]] += 1
        return split

    with new_output(output) as target:
        if not is_file:
            target.mkdir()
        if form.columns:
            schema = pa.schema(form.columns(selection))
            files = {split: target if is_file else target / f"{split}.parquet" for split in splits}
            _write_tables(((split_of(row), row) for row in form.rows(selection)), files, schema)
        else:
            for document in form.rows(selection):
                split = split_of(document["extra"])
                (folder := target / split if held_out else target).mkdir(exist_ok=True)
                text = json.dumps(document, indent=2, ensure_ascii=False)
                (folder / f"{document['trajectory_id']}.json").write_text(text, encoding="utf-8", errors="replace")
    return counts


def _held_out(tasks: Collection[str], share: float, seed: int) -> set[str]:
    """Tasks that share a name stay together."""
    if share and len(tasks) < 2:
        raise JobError("The sets are split by task, and this dataset has only one. Remove `--validation`.")
    count = min(max(round(share * len(tasks)), 1), len(tasks) - 1) if share else 0
    return set(sorted(tasks, key=lambda name: digest("split", seed, name))[:count])


def _write_tables(rows: Iterable[tuple[str, Row]], files: dict[str, Path], schema: Any) -> None:
    # Rows repeat the messages of earlier ones. A dictionary as large as a row group stores each of them once.
    options = {"compression": "zstd", "dictionary_pagesize_limit": _GROUP_BYTES}
    options["write_statistics"] = [field.name for field in schema if not pa.types.is_nested(field.type)]
    with ExitStack() as stack:
        tables = {
            split: _Table(stack.enter_context(pq.ParquetWriter(file, schema, **options)))
            for split, file in files.items()
        }
        for split, row in rows:
            tables[split].add(row)
        for table in tables.values():
            table.flush(0)


class _Table:
    """Rows turn into Arrow early, where they are small and their size is known."""

    def __init__(self, writer: Any) -> None:
        self._writer, self._bytes = writer, 0
        self._rows: list[Row] = []
        self._batches: list[Any] = []

    def add(self, row: Row) -> None:
        self._rows.append(row)
        if len(self._rows) >= _BATCH_ROWS:
            self.flush(_GROUP_BYTES)

    def flush(self, least_bytes: int) -> None:
        if self._rows:
            schema = self._writer.schema
            columns = [_column([row[field.name] for row in self._rows], field.type) for field in schema]
            self._batches.append(pa.RecordBatch.from_arrays(columns, schema=schema))
            self._bytes, self._rows = self._bytes + self._batches[-1].nbytes, []
        if self._batches and self._bytes >= least_bytes:
            self._writer.write_table(pa.Table.from_batches(self._batches))
            self._batches, self._bytes = [], 0


def _column(values: list[Any], kind: Any) -> Any:
    """A list in a row is Python's, or an Arrow array already."""
    if not isinstance(values[0], pa.Array):
        return pa.array(values, kind)
    offsets = pa.array(accumulate(map(len, values), initial=0), pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.concat_arrays(values), kind)
