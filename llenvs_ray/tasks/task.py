"""One loaded task. Whatever it asks for is either honoured or refused by name."""

import codecs
import tomllib
import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from harbor.models.task.config import NetworkMode, TaskOS, VerifierEnvironmentMode
from harbor.models.task.task import Task as HarborTask
from pydantic import ValidationError

from llenvs_ray.core.errors import TaskError
from llenvs_ray.core.records import TaskKey
from llenvs_ray.tasks.images import ImageSource, checksum
from llenvs_ray.tasks.services import MAIN, Service, load_services
from llenvs_ray.tasks.variables import container_env


@dataclass(frozen=True)
class Task:
    harbor: HarborTask
    key: TaskKey
    image: ImageSource
    env: dict[str, str]
    network: bool
    services: dict[str, Service]
    """Those of a compose task, `main` among them, each after those that it depends on."""
    why_not_own: str | None
    """Why only an environment of Harbor's could run it."""
    index: int = 0
    """Its place in its catalog."""

    @property
    def instruction(self) -> str:
        return self.harbor.instruction.removeprefix("\ufeff")

    @property
    def names(self) -> tuple[str, str]:
        """A pattern may match either."""
        return self.key.name, self.harbor.paths.task_dir.name

    @property
    def difficulty(self) -> str:
        return str(self.harbor.config.metadata.get("difficulty") or "n/a")

    def refusal(self, *, own_runtime: bool) -> TaskError | None:
        """Harbor's environments refuse for themselves what they cannot give."""
        cause = _needs(_never_offered(self.harbor)) or (self.why_not_own if own_runtime else None)
        return _unusable(self.harbor.paths.task_dir, cause) if cause else None


def load_task(source: Path | HarborTask) -> Task:
    folder = source if isinstance(source, Path) else source.paths.task_dir
    try:
        _check_saved_as_unix(folder)
        content = checksum(folder)
        return _task(_read(folder, content) if isinstance(source, Path) else source, content)
    except ValidationError as error:
        cause = "; ".join(f"task.toml: {'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    except tomllib.TOMLDecodeError as error:
        cause = f"task.toml is not valid TOML: {error}"
    except UnicodeDecodeError:
        cause = "task.toml or instruction.md is not UTF-8, or the locale is not; use UTF-8 for all three"
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).rstrip(".")
    raise _unusable(folder, cause)


@lru_cache(maxsize=10_000)
def _read(folder: Path, content: str) -> HarborTask:
    """`content` is part of the key, so an edited task is read again."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return HarborTask(folder)


def _task(harbor: HarborTask, content: str) -> Task:
    config = harbor.config.environment
    env = container_env(config.env)
    why_not_own = _needs(
        {"a GPU": config.gpus, "a TPU": config.tpu, "a network allowlist": config.network_mode == NetworkMode.ALLOWLIST}
    )
    try:
        services = load_services(harbor, env)
        image = _image_source(harbor, services.get(MAIN))
    except ValueError as error:
        services, image, why_not_own = {}, ImageSource(content), why_not_own or str(error)
    network = config.network_mode == NetworkMode.PUBLIC
    return Task(harbor, TaskKey(harbor.name, content), image, env, network, services, why_not_own)


def _unusable(folder: Path, cause: str) -> TaskError:
    return TaskError(f"Task {folder} cannot be used: {cause}. Fix it, or name it in `environment.exclude`.")


def _check_saved_as_unix(folder: Path) -> None:
    """Name the editor habits that would otherwise surface as a TOML error or a missing reward."""
    for name in ("task.toml", "tests/test.sh"):
        if (folder / name).is_file():
            content = (folder / name).read_bytes()
            if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise ValueError(f"{name} starts with a byte order mark; save it as UTF-8 without one")
            if name.endswith(".sh") and content.partition(b"\n")[0].endswith(b"\r"):
                raise ValueError(f"{name} has Windows (CRLF) line endings, which bash cannot run; save it with LF")


def _needs(wishes: dict[str, object]) -> str | None:
    names = [name for name, wanted in wishes.items() if wanted]
    return f"it needs {' and '.join(names)}, which this runtime does not offer" if names else None


def _never_offered(task: HarborTask) -> dict[str, object]:
    environment, verifier = task.config.environment, task.config.verifier
    phases = {task.config.agent.network_mode, verifier.network_mode} - {None, environment.network_mode}
    hosts = [phase.allowed_hosts for phase in (task.config.agent, verifier) if phase.allowed_hosts]
    return {
        "Windows": environment.os != TaskOS.LINUX,
        "a network that changes between phases": phases or any(found != environment.allowed_hosts for found in hosts),
        "several steps": task.has_steps,
        "a separate verifier container": verifier.environment
        or verifier.environment_mode == VerifierEnvironmentMode.SEPARATE,
        "verifier collect hooks": verifier.collect,
    }


def _image_source(task: HarborTask, main: Service | None) -> ImageSource:
    config, context = task.config.environment, task.paths.environment_dir
    if main and main.image:
        return main.image
    if config.docker_image:
        return ImageSource.named(config.docker_image, config.build_timeout_sec)
    if not (context / "Dockerfile").is_file():
        raise ValueError("it has neither environment/Dockerfile nor a `docker_image` in task.toml")
    return ImageSource.built(context, config.build_timeout_sec)
