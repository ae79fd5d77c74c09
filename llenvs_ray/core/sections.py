"""The base class and field types of the job file's sections."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationInfo,
    model_validator,
)


def anchor(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path()
    try:
        return (folder / path.expanduser()).resolve()
    except RuntimeError as error:  # An unknown user after ~, or a loop of links.
        raise ValueError(f"cannot be resolved: {error}") from None


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | Path) else value


class _OneOrMore(BeforeValidator):
    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        several = handler(schema)
        return {"anyOf": [several["items"], several]}


def _no_credentials(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if scheme not in ("http", "https") or not rest:
        raise ValueError("should start with http:// or https://")
    if "@" in rest.partition("/")[0] or re.search(r"[?&][\w-]*(key|token|secret|sig)=", rest, re.IGNORECASE):
        raise ValueError("should hold no credentials, because it is stored in the manifest")
    return url


_T = TypeVar("_T")
Several = Annotated[list[_T], _OneOrMore(_as_list)]
"""A list, of which a single text or path needs no brackets."""
Anchored = Annotated[Path, AfterValidator(anchor)]
Url = Annotated[str, AfterValidator(_no_credentials)]
Count = Annotated[int, Field(strict=True, ge=1)]
Whole = Annotated[int, Field(strict=True, ge=0)]
Seconds = Annotated[float, Field(strict=True, gt=0)]
Amount = Annotated[float, Field(strict=True, ge=0)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _may_be_empty(cls, data: object) -> object:
        """YAML reads a section whose keys are all commented out as null."""
        return {} if data is None else data
