"""Downloading datasets of tasks from Harbor's registry."""

import json
import os
from pathlib import Path
from typing import Any

from llenvs_ray.core.errors import JobError, MachineError
from llenvs_ray.core.files import publish, staged
from llenvs_ray.core.ids import digest
from llenvs_ray.core.locks import async_lease
from llenvs_ray.core.params import EnvParams

FORMAT_VERSION = 1
_downloaded: dict[str, list[Path]] = {}


async def download_dataset(name: str, params: EnvParams) -> list[Path]:
    """Return the folders of a dataset's tasks. The registry is asked once per process, and not after `prepare`."""
    if (key := _key(name, params)) not in _downloaded:
        _downloaded[key] = _prepared_folders(name, params) or await _download(name, params, None)
    return _downloaded[key]


async def prepare_dataset(name: str, params: EnvParams) -> None:
    """Download a dataset into the image store, for nodes that cannot reach the registry."""
    record = _record_path(name, params)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        async with async_lease(record.with_suffix(".lease")):
            if not _prepared_folders(name, params):
                folders = [
                    os.path.relpath(each, record.parent) for each in await _download(name, params, record.parent)
                ]
                with staged(record.parent) as file:
                    file.write_text(json.dumps({"format_version": FORMAT_VERSION, "name": name, "folders": folders}))
                    publish(file, record)
    except OSError as error:
        raise MachineError(
            f"Cannot write to {record.parent}: {error.strerror}. Choose another `image_store`."
        ) from None


def _prepared_folders(name: str, params: EnvParams) -> list[Path] | None:
    """Return the task folders that `prepare_dataset` stored, or None if any of them is missing."""
    record = _record_path(name, params)
    try:
        folders = [(record.parent / folder).resolve() for folder in json.loads(record.read_bytes())["folders"]]
    except (OSError, ValueError):
        return None
    return folders if all((folder / "task.toml").exists() for folder in folders) else None


async def _download(name: str, params: EnvParams, folder: Path | None) -> list[Path]:
    if "/" in name and not (params.registry_url or params.registry_path):
        raise JobError(
            f"{name} is a package's name, which Harbor's registry does not list. Run `harbor download {name}`, and "
            "give the folder as `dataset_path`."
        )
    try:
        return [item.downloaded_path for item in await _client(params).download_dataset(name, output_dir=folder)]
    except Exception as error:  # Harbor lets the errors of its HTTP, database and Git clients through.
        raise JobError(
            f"Cannot get the dataset {name} from Harbor's registry: {error}. Check `name`, give a local folder as "
            "`dataset_path`, or run `llenvs-ray prepare` where there is a network."
        ) from error


def _key(name: str, params: EnvParams) -> str:
    return digest(name, params.registry_url, params.registry_path and str(params.registry_path))


def _record_path(name: str, params: EnvParams) -> Path:
    return params.shared_images / "tasks" / f"{_key(name, params)}.json"


async def list_datasets(params: EnvParams) -> list[str]:
    try:
        found = await _client(params).list_datasets()
    except Exception as error:
        raise JobError(f"Cannot list the datasets of Harbor's registry: {error}.") from error
    return sorted(f"{dataset.name}@{dataset.version}" if dataset.version else dataset.name for dataset in found)


def _client(params: EnvParams) -> Any:
    # The registry client takes longer to import than the rest of Harbor, and local tasks do not need it.
    from harbor.registry.client.factory import RegistryClientFactory

    return RegistryClientFactory.create(params.registry_url, params.registry_path)
