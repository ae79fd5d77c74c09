"""Loads a job file, applies command-line overrides, and reports each mistake with the key that is at fault."""

import dataclasses
import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from llenvs_ray.core.bounded_yaml import MAX_DEPTH, BoundedLoader, yaml_error
from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError

MAX_JOB_BYTES = 4 * 2**20
_MAX_DIGITS, _MAX_PROBLEMS = 100, 100
_TAGS = "tag:yaml.org,2002:"
_NOT_DECIMAL = re.compile(r"[-+]?0+[1-7][0-7_]+|.*:.*")
"""Matches numbers that YAML 1.1 reads as octal (010) or in base 60 (1:30)."""


class _Loader(BoundedLoader):
    """Rejects input that plain YAML would silently misread, such as a repeated key, where only the last would count."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml_error(f"`{key.value:.60}` is given twice", key)
                if node.flow_style and not key.style and ":" in key.value and value.tag == f"{_TAGS}null":
                    raise yaml_error(f"`{key.value:.60}` needs a space after its colon", key)
                seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAGS)
        if kind in ("int", "float") and isinstance(node, yaml.ScalarNode):
            if len(node.value) > _MAX_DIGITS:
                raise yaml_error(f"a number has over {_MAX_DIGITS} digits; if it is text, put it in quotes", node)
            if _NOT_DECIMAL.fullmatch(node.value):
                raise yaml_error(f"YAML reads {node.value} in base 8 or 60; write a plain number, or use quotes", node)
        try:
            value = super().construct_object(node, deep)
            # JSON writes a character such as an emoji as a surrogate pair, which YAML does not join.
            return value.encode("utf-16", "surrogatepass").decode("utf-16") if isinstance(value, str) else value
        except (ValueError, LookupError, AttributeError, TypeError):
            raise yaml_error(f"{node.value!r:.60} is not a valid {'text' if kind == 'str' else kind}", node) from None


# YAML 1.1 reads 1e-3 as text, so make it a float. A longer run of digits before the "e" is more likely a commit hash.
_Loader.add_implicit_resolver(f"{_TAGS}float", re.compile(r"[-+]?(\d{1,3}|\d+\.\d*)[eE][-+]?\d{1,2}$"), "-+0123456789")


def load_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    """Read a job file, apply overrides of the form `key.path=value`, and validate it. Raises `JobError`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JOB_BYTES + 1)
    except OSError as error:
        raise JobError(f"Cannot read the job file {path}: {error.strerror}.") from None
    if len(content) > MAX_JOB_BYTES:
        raise JobError(f"{path} is over {MAX_JOB_BYTES // 2**20} MiB, the limit for a job file.")
    data = _parse_yaml(content, str(path))
    if not isinstance(data, dict):
        raise JobError(f"{path} is not a job: it needs the keys `output`, `environment` and `policy`.")
    return with_overrides(data, overrides, str(path), path.parent)


def with_overrides(data: object, overrides: Sequence[str], source: str, folder: Path = Path()) -> Job:
    """Apply overrides of the form `key.path=value` to a raw job, and validate it. `source` names the job in errors."""
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not all(key.split(".")) or not key.isprintable():
            raise JobError(f"The override `{override}` should look like `branch.rollouts_per_state=16`.")
        if key.count(".") >= MAX_DEPTH:
            raise JobError(f"The override `{key:.60}...` is nested over {MAX_DEPTH} levels deep.")
        parsed = _parse_yaml(value, f"The override of `{key}`")
        if "#" in value and (parsed or "") == value.partition("#")[0].strip():
            raise JobError(f"In the override of `{key}`, YAML takes the # for a comment. Put the text in quotes.")
        data = _with_value(data, key.split("."), parsed)
    return validated(Job, data, source, folder)


def validated[M: BaseModel](model: type[M], data: object, source: str, folder: Path = Path()) -> M:
    """Validate `data` against `model`, resolving relative paths from `folder`. Raises a readable `JobError`."""
    try:
        return model.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for detail in error.errors()[:_MAX_PROBLEMS]:
            key, problem = _explain(model, detail)
            problems.setdefault(key, []).append(problem)
        lines = [f"{key}: " * bool(key) + ", or ".join(dict.fromkeys(found)) for key, found in problems.items()]
        raise JobError("\n  ".join([f"{source} is not valid:", *lines[:20]])) from None


def _parse_yaml(text: str | bytes, source: str) -> object:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f" at line {mark.line + 1}" if mark else ""
        before, nbsp, _ = ((mark and mark.buffer) or "").partition("\N{NO-BREAK SPACE}")
        hint = f" Line {before.count('\n') + 1} has a no-break space, which YAML takes for a letter." if nbsp else ""
        raise JobError(f"{source} is not valid YAML{line}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise JobError(f"{source} is not UTF-8 text: {error.reason} at position {error.position}.") from None
    except (ValueError, OverflowError) as error:
        raise JobError(f"{source} is not valid YAML: {error}.") from None


def _with_value(data: object, keys: list[str], value: object) -> object:
    """Return a copy of `data` with the nested key set. Changing it in place would also change its YAML aliases."""
    if not keys:
        return value
    section = data if isinstance(data, dict) else {}
    return {**section, keys[0]: _with_value(section.get(keys[0]), keys[1:], value)}


def _explain(model: type[BaseModel], detail: ErrorDetails) -> tuple[str, str]:
    """Turn one of Pydantic's errors into the dotted key at fault and a plain description of the problem."""
    known = sorted(set(keys_of(model)))
    names = {part for key in known for part in key.split(".")}
    # Pydantic's locations also hold the labels of union members, which the user never wrote.
    parts = [str(part) for part in detail["loc"] if isinstance(part, int) or part in names]
    match detail["type"]:
        case "extra_forbidden" | "invalid_key" | "unexpected_keyword_argument":
            name = str(detail["loc"][-1])
            key = ".".join([*(parts[:-1] if name in names else parts), name])
            others = [other for other in known if other != key]
            similar_names = difflib.get_close_matches(name, names, 1)
            suggestions = difflib.get_close_matches(
                key, [k for k in others if k.rpartition(".")[2] in similar_names], 1, 0
            )
            return key, f"unknown key; did you mean `{suggestions[0]}`?" if suggestions else "unknown key; remove it"
        case "missing":
            problem = "is required"
        case "union_tag_not_found":
            problem = "needs a `type`"
        case "union_tag_invalid":
            problem = f"`type` should be one of {detail['ctx']['expected_tags']}, not {detail['ctx']['tag']!r}"
        case "model_type" | "model_attributes_type":
            problem = "should be a section of `key: value` lines"
        case "string_type":
            problem = "should be text; put it in quotes"
        case "int_type" | "float_type" | "bool_type" if isinstance(detail["input"], str):
            problem = f"{detail['msg'].removeprefix('Input ')}, not the text {detail['input'][:40]!r}"
        case _:
            problem = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return ".".join(parts), problem


def keys_of(annotation: object, prefix: str = "") -> Iterator[str]:
    """Yield every dotted key that a model accepts, such as `branch.actions.taken`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + (field.alias or name)
            yield from keys_of(field.annotation, f"{prefix}{name}.")
    # `is_dataclass` alone would also match Pydantic's validators, which are instances of dataclasses.
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        yield from (prefix + field.name for field in dataclasses.fields(annotation))
    for member in get_args(annotation):
        yield from keys_of(member, prefix)
