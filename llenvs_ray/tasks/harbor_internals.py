"""Everything that relies on Harbor's private names, on its source files, or on the exact commands that it runs.

A release of Harbor may change any of these without notice. `tests/unit/test_harbor_internals.py` fails when it does.
"""

import ast
import copy
import re
import sys
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import harbor
from harbor.models.task.config import TaskConfig
from harbor.models.task.file_filter import TaskFileFilter
from harbor.models.task.paths import TaskPaths
from harbor.models.task.task import Task as HarborTask
from harbor.utils.file_selection import FileSelection

from llenvs_ray.core.errors import MachineError

if TYPE_CHECKING:
    from harbor.environments.base import BaseEnvironment as _MixinBase
else:  # Every process that loads a task imports this module, and most of them need no environment class.
    _MixinBase = object


# Tasks


def relocated_task(task: HarborTask, folder: Path) -> HarborTask:
    """Return a copy of `task` that reads its files from `folder`, which never changes. A caller's edits are kept."""
    relocated = copy.copy(task)
    relocated._task_dir, relocated.paths, relocated.file_filter = folder, TaskPaths(folder), _CachingFilter(folder)
    return relocated


class _CachingFilter(TaskFileFilter):
    """Harbor's verifier lists and checks the tests for every grading, which costs more than a short test does."""

    def __init__(self, task_dir: Path) -> None:
        super().__init__(task_dir)
        self._selections: dict[Path, FileSelection] = {}
        self._included: set[Path] = set()

    def select(self, source_dir: Path) -> FileSelection:
        if source_dir not in self._selections:
            self._selections[source_dir] = super().select(source_dir)
        return self._selections[source_dir]

    def require_included(self, path: Path) -> None:
        if path not in self._included:
            super().require_included(path)
            self._included.add(path)


def environment_only_task(name: str, config: TaskConfig, environment_dir: Path, base: HarborTask | None) -> HarborTask:
    """Return a task that only defines a container. Harbor's constructor would insist on a whole task folder."""
    task = copy.copy(base) if base else HarborTask.__new__(HarborTask)
    task.name, task.config = name, config
    task.paths = _PathsWithEnvironmentDir(base.paths.task_dir if base else environment_dir.parent, environment_dir)
    return task


class _PathsWithEnvironmentDir(TaskPaths):
    def __init__(self, task_dir: Path, environment_dir: Path) -> None:
        super().__init__(task_dir)
        self._environment_dir = environment_dir

    @property
    def environment_dir(self) -> Path:
        return self._environment_dir


# Environments


class EnvironmentInternals(_MixinBase):
    """A mixin that gives a subclass of Harbor's `BaseEnvironment` public names for the private parts that it needs."""

    def _validate_definition(self) -> None:
        """Harbor requires this method. The engine validates a task when it loads it."""

    def exec_variables(self, env: dict[str, str] | None) -> dict[str, str]:
        """Merge `env` with the task's variables and with those of any enclosing `scoped_exec_env`."""
        return self._merge_env(env) or {}

    @property
    def resource_limits(self) -> dict[str, float | None]:
        """The `cpus` and `memory_mb` to enforce, after the overrides and enforcement policies of `harbor run`."""
        return {"cpus": self._effective_cpus, "memory_mb": self._effective_memory_mb}

    @property
    def wants_host_mounts(self) -> bool:
        return bool(self._host_mounts)

    @property
    def uploads_environment_dir(self) -> bool:
        return self._enable_environment_dir_upload


def is_transfer_archive(path: str) -> bool:
    """Whether `path` is a tar archive that Harbor made in a container, to download it and extract it on the host."""
    return PurePosixPath(path).name.startswith(".hb-transfer-")


# The verifier runs these two commands as root before it runs the tests.

REMOVE_REWARDS_COMMAND = "rm -f -- /logs/verifier/reward.txt /logs/verifier/reward.json"
MAKE_EXECUTABLE_COMMAND = re.compile(r"chmod \+x (?P<script>/tests/[\w./-]+)")


# Agents


def set_oracle_step(oracle: Any, number: int) -> None:
    """Make Harbor's oracle solve this task step next. It counts its own runs, but a branch can start at any step."""
    oracle._step_index = number


# Terminus-2's parsers and prompts are read from its files. Importing its package would import litellm, which costs
# every actor 4 s and 245 MB.

_TERMINUS_FOLDER = Path(harbor.__file__).parent / "agents" / "terminus_2"


@cache
def terminus_parser(reply_format: str) -> Any:
    """Return Terminus-2's parser for replies in `json` or `xml`."""
    source = _TERMINUS_FOLDER / f"terminus_{reply_format}_plain_parser.py"
    spec = spec_from_file_location(f"{__name__}.{reply_format}", source)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, f"Terminus{reply_format.upper()}PlainParser")()


@cache
def terminus_template(reply_format: str) -> str:
    """Return the template of Terminus-2's first prompt."""
    return (_TERMINUS_FOLDER / "templates" / f"terminus-{reply_format}-plain.txt").read_text(encoding="utf-8")


def terminus_prompt(phrase: str, *values: object) -> str:
    """Find the string literal in Terminus-2's source that contains `phrase`, and fill its fields with `values`."""
    pieces = _terminus_literal(phrase)
    if pieces.count(None) != len(values):
        raise MachineError(f"This version of Harbor has changed Terminus-2's prompt with {phrase!r}.")
    remaining = iter(values)
    return "".join(str(next(remaining)) if piece is None else piece for piece in pieces)


@cache
def _terminus_literal(phrase: str) -> list[str | None]:
    """Return the literal's fixed pieces in order, with None for each field of an f-string."""
    for node in ast.walk(_terminus_source()):
        if isinstance(node, ast.JoinedStr | ast.Constant):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            pieces = [str(part.value) if isinstance(part, ast.Constant) else None for part in parts]
            if any(phrase in piece for piece in pieces if piece):
                return pieces
    raise MachineError(f"This version of Harbor lacks Terminus-2's prompt with {phrase!r}.")


@cache
def _terminus_source() -> ast.Module:
    return ast.parse((_TERMINUS_FOLDER / "terminus_2.py").read_bytes())
