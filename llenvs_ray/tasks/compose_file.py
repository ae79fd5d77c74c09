"""The subset of the Compose file format that the engine runs. Any other field is refused by name."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from llenvs_ray.core.bounded_yaml import BoundedLoader
from llenvs_ray.tasks.variables import interpolate

_MAX_BYTES = 2**20
_UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(us|ms|s|m|h)")
type Condition = Literal["service_started", "service_healthy", "service_completed_successfully"]


def _seconds(value: object) -> float:
    if not isinstance(value, str) or not value or _DURATION.sub("", value):
        raise ValueError("should be a duration, such as 1m30s")
    return sum(float(count) * _UNITS[unit] for count, unit in _DURATION.findall(value))


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _variables(value: object) -> object:
    if isinstance(value, list):
        return {name: text if equals else None for name, equals, text in (str(item).partition("=") for item in value)}
    return value


def _dependencies(value: object) -> object:
    return {str(name): {} for name in value} if isinstance(value, list) else value


def _volume(value: object) -> object:
    if not isinstance(value, str):
        return value
    source, _, rest = value.partition(":")
    target, _, options = rest.partition(":")
    if not target:
        return {"target": source}
    kind = "bind" if source.startswith((".", "/", "~")) else "volume"
    return {"type": kind, "source": source, "target": target, "read_only": "ro" in options.split(",")}


Duration = Annotated[float, BeforeValidator(_seconds)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_extensions(cls, data: object) -> object:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if not key.startswith("x-") and value is not None}
        return {} if data is None else data


class Build(_Section):
    context: str = "."
    dockerfile: str = "Dockerfile"


class Dependency(_Section):
    condition: Condition = "service_started"


class HealthcheckSection(_Section):
    test: list[str] | str | None = None
    disable: bool = False
    interval: Duration = 30
    timeout: Duration = 30
    start_period: Duration = 0
    start_interval: Duration = 5
    retries: int = 3


class Volume(_Section):
    type: Literal["volume", "bind", "tmpfs"] = "volume"
    source: str | None = None
    target: Annotated[str, Field(pattern="^/")]
    read_only: bool = False


class ServiceSection(_Section):
    image: str | None = None
    build: Annotated[Build, BeforeValidator(lambda v: {"context": v} if isinstance(v, str) else v)] | None = None
    command: Words | None = None
    entrypoint: Words | None = None
    environment: Annotated[dict[str, str | None], BeforeValidator(_variables)] = {}
    working_dir: str | None = None
    volumes: list[Annotated[Volume, BeforeValidator(_volume)]] = []
    depends_on: Annotated[dict[str, Dependency], BeforeValidator(_dependencies)] = {}
    healthcheck: HealthcheckSection | None = None
    expose: list[str] = []
    """Accepted and ignored, because services can already reach all of each other's ports."""


class ComposeFile(_Section):
    version: str | None = None
    name: str | None = None
    services: dict[Name, ServiceSection]
    volumes: dict[Name, _Section] = {}


class _Loader(BoundedLoader):
    """Keeps scalars such as `no`, `010` and `1.10` as text, because variables and arguments need them unchanged."""


for _tag in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def read_compose_file(path: Path, variables: Mapping[str, str]) -> ComposeFile:
    """Parse the file and fill in its variables. Raises a `ValueError` that says what is wrong with it."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES} bytes")

    def filled(node: Any) -> Any:
        if isinstance(node, dict):
            return {str(key): filled(value) for key, value in node.items()}
        if isinstance(node, list):
            return [filled(item) for item in node]
        return interpolate(node, variables) if isinstance(node, str) else node

    try:
        return ComposeFile.model_validate(filled(yaml.load(path.read_bytes(), _Loader)))
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    except ValidationError as error:
        problems = [
            f"`{'.'.join(map(str, e['loc']))}` "
            + ("is not supported" if e["type"] == "extra_forbidden" else f"is wrong ({e['msg']})")
            for e in error.errors()
        ]
        raise ValueError(", ".join(problems[:10])) from None
