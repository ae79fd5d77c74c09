"""The base class of the job file's sections, and the field types that they share."""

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


def resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Make a path absolute. A relative path starts from the job file's folder, which the validation context holds."""
    folder: Path = info.context["folder"] if info.context else Path()
    try:
        return (folder / path.expanduser()).resolve()
    except RuntimeError as error:  # The path has an unknown user after ~, or a loop of symbolic links.
        raise ValueError(f"cannot be resolved: {error}") from None


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | Path) else value


class _ItemOrList(BeforeValidator):
    """A validator whose JSON Schema allows either one item or a list of items."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        list_schema = handler(schema)
        return {"anyOf": [list_schema["items"], list_schema]}


def _check_url(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if scheme not in ("http", "https") or not rest:
        raise ValueError("should start with http:// or https://")
    if "@" in rest.partition("/")[0] or re.search(r"[?&][\w-]*(key|token|secret|sig)=", rest, re.IGNORECASE):
        raise ValueError("should hold no credentials, because it is stored in the manifest")
    return url


_T = TypeVar("_T")
OneOrMore = Annotated[list[_T], _ItemOrList(_as_list)]
"""A list. A single string or path is accepted too, as a list of one item."""
ResolvedPath = Annotated[Path, AfterValidator(resolve_path)]
"""A path in a job file, which is made absolute during validation."""
Url = Annotated[str, AfterValidator(_check_url)]
"""An HTTP or HTTPS address that contains no credentials."""
PositiveInt = Annotated[int, Field(strict=True, ge=1)]
NonNegativeInt = Annotated[int, Field(strict=True, ge=0)]
Seconds = Annotated[float, Field(strict=True, gt=0)]
NonNegativeFloat = Annotated[float, Field(strict=True, ge=0)]


class Section(BaseModel):
    """A frozen section of the job file that rejects unknown keys.

    The docstrings of its fields become `docs/job-file.md`.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _treat_null_as_empty(cls, data: object) -> object:
        """YAML reads a section whose keys are all commented out as null."""
        return {} if data is None else data
