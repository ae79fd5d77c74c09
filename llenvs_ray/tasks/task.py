"""One loaded task. Whatever it asks for is either honoured or refused here by name."""

import codecs
import hashlib
import os
import tomllib
import warnings
from dataclasses import dataclass
from pathlib import Path

from harbor.models.task.config import NetworkMode, TaskOS, VerifierEnvironmentMode
from harbor.models.task.task import Task as HarborTask
from harbor.utils.env import get_required_host_vars, is_sensitive_env_key, resolve_env_vars
from pydantic import ValidationError

from llenvs_ray.core.errors import TaskError
from llenvs_ray.core.ids import digest
from llenvs_ray.core.records import TaskKey


@dataclass(frozen=True)
class ImageSource:
    """A prebuilt image's name, or a build context. Equal content gives an equal `identity`."""

    identity: str
    reference: str | None = None
    context: Path | None = None
    timeout: float = 600


@dataclass(frozen=True)
class Task:
    harbor: HarborTask
    key: TaskKey
    image: ImageSource
    env: dict[str, str]
    network: bool

    @property
    def instruction(self) -> str:
        return self.harbor.instruction

    @property
    def difficulty(self) -> str:
        return str(self.harbor.config.metadata.get("difficulty") or "n/a")


def load_task(folder: Path) -> Task:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            _check_saved_as_unix(folder)
            harbor = HarborTask(folder)
        harbor.instruction = harbor.instruction.removeprefix("\ufeff")
        if unsupported := _unsupported(harbor):
            raise ValueError(f"it needs {' and '.join(unsupported)}, which the engine does not offer")
        return Task(
            harbor=harbor,
            key=TaskKey(harbor.name, checksum(folder)),
            image=_image_source(harbor),
            env=_container_env(harbor.config.environment.env),
            network=harbor.config.environment.network_mode == NetworkMode.PUBLIC,
        )
    except ValidationError as error:
        cause = "; ".join(f"task.toml: {'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    except tomllib.TOMLDecodeError as error:
        cause = f"task.toml is not valid TOML: {error}"
    except UnicodeDecodeError:
        cause = "task.toml or instruction.md is not UTF-8; save both as UTF-8"
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).rstrip(".")
    raise TaskError(f"Task {folder} cannot be used: {cause}. Fix it, or name it in `environment.exclude`.")


def checksum(folder: Path) -> str:
    """Covers every path under `folder`, its content and its executable bit, apart from Git and Python caches."""
    entries: list[tuple[str, object]] = []
    for parent, folders, files in folder.walk():
        folders[:] = [name for name in folders if name != "__pycache__" and (parent, name) != (folder, ".git")]
        entries += [(str((parent / name).relative_to(folder)), _content(parent / name)) for name in folders + files]
    return digest(sorted(entries))


def _content(path: Path) -> object:
    if not path.is_file():
        return os.readlink(path) if path.is_symlink() else None
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest(), bool(path.stat().st_mode & 0o100)
    except PermissionError:
        return "unreadable"


def _check_saved_as_unix(folder: Path) -> None:
    """Name the editor habits that would otherwise surface as a TOML error or a missing reward."""
    for name in ("task.toml", "tests/test.sh"):
        if (folder / name).is_file():
            content = (folder / name).read_bytes()
            if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise ValueError(f"{name} starts with a byte order mark; save it as UTF-8 without one")
            if name.endswith(".sh") and content.partition(b"\n")[0].endswith(b"\r"):
                raise ValueError(f"{name} has Windows (CRLF) line endings, which bash cannot run; save it with LF")


def _unsupported(task: HarborTask) -> list[str]:
    environment, verifier = task.config.environment, task.config.verifier
    phases = {task.config.agent.network_mode, verifier.network_mode} - {None, environment.network_mode}
    needs = {
        "Windows": environment.os != TaskOS.LINUX,
        "a GPU": environment.gpus,
        "a TPU": environment.tpu,
        "a network allowlist": environment.network_mode == NetworkMode.ALLOWLIST,
        "a network mode that changes between phases": phases,
        "several containers (docker-compose.yaml)": (task.paths.environment_dir / "docker-compose.yaml").exists(),
        "several steps": task.has_steps,
        "a separate verifier container": verifier.environment
        or verifier.environment_mode == VerifierEnvironmentMode.SEPARATE,
        "verifier collect hooks": verifier.collect,
    }
    return [name for name, needed in needs.items() if needed]


def _image_source(task: HarborTask) -> ImageSource:
    config, context = task.config.environment, task.paths.environment_dir
    if config.docker_image:
        return ImageSource(digest(config.docker_image), config.docker_image, timeout=config.build_timeout_sec)
    if not (context / "Dockerfile").is_file():
        raise ValueError("it has neither environment/Dockerfile nor a `docker_image` in task.toml")
    return ImageSource(checksum(context), context=context, timeout=config.build_timeout_sec)


def _container_env(declared: dict[str, str]) -> dict[str, str]:
    """Fill in `${VAR}` from the host, except for secrets, which the policy could print and snapshots would hold."""
    env = {}
    for name, value in declared.items():
        match get_required_host_vars({name: value}):
            case [(variable, default)] if is_sensitive_env_key(variable):
                if default is None:
                    raise ValueError(f"[environment.env] would hand the host's secret {variable} to the policy")
                env[name] = default
            case _:
                env |= resolve_env_vars({name: value})
    return env
