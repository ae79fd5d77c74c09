"""The derived tables in memory. Only the rows of the trajectories that have changed are replaced."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from llenvs_ray.core.rows import Row
from llenvs_ray.dataset.tables import DERIVED, RowBuffer, arrow

type ChangedEstimates = Iterable[tuple[str, Mapping[str, list[Row]]]]
"""The id of each changed trajectory, with all its rows by the name of their table."""
_ORDER = [(column, "ascending") for column in ("task_name", "task_checksum", "rollout_id")]


class DerivedTables:
    def __init__(self) -> None:
        self._tables = {name: arrow(name, []) for name in DERIVED}

    def discard(self, trajectory_ids: Collection[str]) -> None:
        ids = pa.array(list(trajectory_ids), pa.string())
        self._tables = {name: t.filter(pc.invert(pc.is_in(t["rollout_id"], ids))) for name, t in self._tables.items()}

    def update(self, changed: ChangedEstimates) -> dict[str, Any]:
        """Return all the tables, as Arrow."""
        fresh, stale = {name: RowBuffer(name) for name in DERIVED}, []
        for trajectory_id, tables in changed:
            stale.append(trajectory_id)
            for name, rows in tables.items():
                fresh[name].extend(rows)
        if stale:
            self.discard(stale)
            for name, kept in self._tables.items():
                self._tables[name] = pa.concat_tables([kept, fresh[name].to_arrow()]).sort_by(_ORDER)
        return dict(self._tables)
