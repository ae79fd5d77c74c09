"""Harbor's registry of datasets."""

from pathlib import Path
from typing import Any

from llenvs_ray.core.errors import JobError
from llenvs_ray.core.params import EnvParams

_downloaded: dict[tuple[object, ...], list[Path]] = {}


async def download_dataset(name: str, params: EnvParams) -> list[Path]:
    """The folders of a dataset's tasks. A process asks once for each."""
    key = (name, params.registry_url, params.registry_path)
    if key not in _downloaded:
        try:
            _downloaded[key] = [item.downloaded_path for item in await _client(params).download_dataset(name)]
        except Exception as error:  # Harbor lets the errors of its HTTP, database and Git clients through.
            raise JobError(
                f"Cannot get the dataset {name} from Harbor's registry: {error}. "
                "Check `name`, or give a local folder as `dataset_path`."
            ) from error
    return _downloaded[key]


async def list_datasets(params: EnvParams) -> list[str]:
    try:
        found = await _client(params).list_datasets()
    except Exception as error:
        raise JobError(f"Cannot list the datasets of Harbor's registry: {error}.") from error
    return sorted(f"{dataset.name}@{dataset.version}" if dataset.version else dataset.name for dataset in found)


def _client(params: EnvParams) -> Any:
    # The registry client takes longer to import than the rest of Harbor, and local tasks do without it.
    from harbor.registry.client.factory import RegistryClientFactory

    return RegistryClientFactory.create(params.registry_url, params.registry_path)
