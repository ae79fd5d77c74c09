"""The columns that identify the task and the rollout from which an exported row came."""

import pyarrow as pa

from llenvs_ray.core.rows import Row

ORIGIN_COLUMNS = {"task_name": pa.string(), "rollout_id": pa.string()}


def origin_of(row: Row) -> Row:
    """Pick the origin columns out of a dataset's row."""
    return {name: row[name] for name in ORIGIN_COLUMNS}
