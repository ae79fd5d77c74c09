"""Implements `llenvs-ray tasks`: lists the tasks of a job, folder or registry dataset, and why any would be refused.

No container is started.
"""

import asyncio
import json
from pathlib import Path
from typing import Any

import typer

from llenvs_ray.cli.text import plain_console, plain_table, printable
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.jobfile import load_job, validated
from llenvs_ray.core.params import EnvironmentConfig, EnvParams
from llenvs_ray.restore.eligibility import eligibility
from llenvs_ray.runtimes.registry import is_own
from llenvs_ray.tasks.catalog import load_catalog
from llenvs_ray.tasks.registry import list_datasets

_ERROR_SOURCE = "The command line"


def show_tasks(source: str | None, difficulties: list[str], registry: str | None, as_json: bool) -> None:
    registry_params = {"registry_url" if "://" in registry else "registry_path": registry} if registry else {}
    if source is None:
        names = asyncio.run(list_datasets(validated(EnvParams, registry_params, _ERROR_SOURCE)))
        typer.echo(json.dumps(names) if as_json else printable("\n".join(names)))
        return
    config = _environment(source, registry_params)
    rows = _rows(config.model_copy(update={"difficulties": difficulties or config.difficulties}))
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
        return
    table = plain_table("index", "task", "difficulty", "timeout", "exact snapshots")
    for row in rows:
        if row["task_index"] is not None:
            timeout = f"{row['recommended_timeout_sec']:g} s" if row["recommended_timeout_sec"] else "-"
            exact = "refused" if row["problem"] else "yes" if row["eligible"] else f"no: {row['reason_detail']}"
            table.add_row(
                *map(printable, (str(row["task_index"]), row["task_name"], row["difficulty"], timeout, exact))
            )
    console = plain_console(width=1000)
    console.print(table)
    for row in rows:
        if row["problem"]:
            console.print(printable(row["problem"]), soft_wrap=True)


def _environment(source: str, registry_params: dict[str, str]) -> EnvironmentConfig:
    path = Path(source)
    if path.is_dir():
        return validated(EnvironmentConfig, {"params": {"dataset_path": source}}, _ERROR_SOURCE)
    if path.is_file():
        return load_job(path).environment
    if "@" not in source:
        raise JobError(f"{source} is neither a job file nor a folder. Write a registry dataset as name@version.")
    return validated(EnvironmentConfig, {"name": source, "params": registry_params}, _ERROR_SOURCE)


def _rows(config: EnvironmentConfig) -> list[dict[str, Any]]:
    is_own(config.params)  # This raises for an unknown `environment_type` before anything is downloaded.
    catalog = asyncio.run(load_catalog(config))
    rows: list[dict[str, Any]] = [
        vars(eligibility(task, params := config.params_for(*task.names)))
        | {
            "difficulty": task.difficulty,
            "recommended_timeout_sec": task.harbor.config.agent.timeout_sec,
            "problem": str(task.refusal(own_runtime=is_own(params)) or "") or None,
        }
        for task in catalog.tasks
    ]
    blank = dict.fromkeys(rows[0])
    return rows + [blank | {"task_name": key.name, "problem": str(error)} for key, error in catalog.broken.items()]
