"""The services of a task that has a Compose file, validated and sorted into the order in which they can start."""

import graphlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harbor.models.task.task import Task as HarborTask

from llenvs_ray.tasks.compose_file import (
    ComposeFile,
    Condition,
    HealthcheckSection,
    ServiceSection,
    Volume,
    read_compose_file,
)
from llenvs_ray.tasks.images import Healthcheck, ImageSource, health_argv
from llenvs_ray.tasks.variables import interpolate

COMPOSE_FILE = "docker-compose.yaml"
MAIN = "main"
MAX_SERVICES = 32
_LOGS = {"VERIFIER_LOGS": "/logs/verifier", "AGENT_LOGS": "/logs/agent", "ARTIFACTS": "/logs/artifacts"}
_HOST_LOGS = "/harbor-trial-logs"
"""A placeholder for Harbor's log folders on the host. Its mounts are dropped, as logs are read over the channel."""


@dataclass(frozen=True)
class Mount:
    kind: Literal["volume", "bind", "tmpfs"]
    source: str
    """A volume's name, or a path under the task's `environment/`."""
    target: str
    read_only: bool


@dataclass(frozen=True)
class ComposeService:
    """One container of a Compose task. A setting that is None is taken from the image."""

    name: str
    image: ImageSource | None
    entrypoint: tuple[str, ...] | None
    command: tuple[str, ...] | None
    env: dict[str, str]
    workdir: str | None
    mounts: tuple[Mount, ...]
    after: dict[str, Condition]
    healthcheck: Healthcheck | None


def load_services(task: HarborTask, env: Mapping[str, str]) -> dict[str, ComposeService]:
    """Return the services by name, or nothing if there is no Compose file. Raises `ValueError` if it is invalid."""
    folder, config = task.paths.environment_dir, task.config.environment
    if not (folder / COMPOSE_FILE).exists():
        return {}
    variables = {**env, "CONTEXT_DIR": ".", "MAIN_IMAGE_NAME": MAIN, "PREBUILT_IMAGE_NAME": config.docker_image or ""}
    for name, target in _LOGS.items():
        variables |= {f"ENV_{name}_PATH": target, f"HOST_{name}_PATH": _HOST_LOGS}
    try:
        file = read_compose_file(folder / COMPOSE_FILE, variables)
        sections = {MAIN: ServiceSection(), **file.services}
        return {
            name: _service(name, sections[name], file, folder, config.build_timeout_sec, variables)
            for name in _start_order(sections)
        }
    except ValueError as error:
        raise ValueError(f"{COMPOSE_FILE}: {error}") from None


def _start_order(sections: dict[str, ServiceSection]) -> list[str]:
    if len(sections) > MAX_SERVICES:
        raise ValueError(f"it has over {MAX_SERVICES} services")
    if unknown := {other for section in sections.values() for other in section.depends_on} - set(sections):
        raise ValueError(f"`depends_on` names {min(unknown)}, which is no service")
    try:
        return list(graphlib.TopologicalSorter({name: s.depends_on for name, s in sections.items()}).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"`depends_on` goes in a circle: {', '.join(error.args[1])}") from None


def _service(
    name: str, section: ServiceSection, file: ComposeFile, folder: Path, timeout: float, variables: Mapping[str, str]
) -> ComposeService:
    image = None
    if build := section.build:
        context = folder / _relative_inside(folder, build.context)
        if not (folder / _relative_inside(folder, f"{build.context}/{build.dockerfile}")).is_file():
            raise ValueError(f"{build.context}/{build.dockerfile} is not a file")
        image = ImageSource.built(context, timeout, build.dockerfile)
    elif section.image and (name, section.image) != (MAIN, MAIN):
        image = ImageSource.named(section.image, timeout)
    elif name != MAIN:
        raise ValueError(f"service {name} has neither `image` nor `build`")
    env = {key: value for key, value in section.environment.items() if value is not None}
    for key in section.environment.keys() - env.keys():
        env |= {key: value} if (value := interpolate(f"${{{key}}}", variables)) else {}
    # An anonymous volume needs no mount, because no other container can share it.
    volumes = [v for v in section.volumes if v.source != _HOST_LOGS and (v.source or v.type == "tmpfs")]
    return ComposeService(
        name=name,
        image=image,
        entrypoint=section.entrypoint,
        command=section.command,
        env=env,
        workdir=section.working_dir,
        mounts=tuple(_mount(volume, file, folder) for volume in volumes),
        after={other: dependency.condition for other, dependency in section.depends_on.items()},
        healthcheck=_healthcheck(section.healthcheck) if section.healthcheck else None,
    )


def _mount(volume: Volume, file: ComposeFile, folder: Path) -> Mount:
    source = volume.source or ""
    if volume.type == "volume" and source not in file.volumes:
        raise ValueError(f"the volume {source} is not declared under `volumes`")
    return Mount(
        volume.type,
        _relative_inside(folder, source) if volume.type == "bind" else source,
        volume.target,
        volume.read_only,
    )


def _relative_inside(folder: Path, path: str) -> str:
    """Return `path` relative to `folder`. It must stay inside, or it could expose the tests or the host's files."""
    found = (folder / path).resolve()
    if path.startswith("~") or not found.is_relative_to(folder.resolve()):
        raise ValueError(f"the path {path} is outside the task's environment folder")
    return str(found.relative_to(folder.resolve()))


def _healthcheck(health: HealthcheckSection) -> Healthcheck | None:
    if health.test is None and not health.disable:
        return None
    argv = () if health.disable else health_argv(health.test)
    if not (argv or health.disable or health.test == ["NONE"]):
        raise ValueError("a healthcheck's `test` should start with CMD, CMD-SHELL or NONE")
    return Healthcheck(argv, health.interval, health.timeout, health.start_period, health.retries)
