"""Installs a tool into the tools folder, so that other nodes see either the whole installation or none of it.

    bin/criu -> ../criu-1a2b3c4d/criu    The only name that the engine looks for.
    criu-1a2b3c4d/criu                   A script that starts the program on its own loader.
    criu-1a2b3c4d/lib/                   The program, its loader and its libraries.
    criu-1a2b3c4d/manifest.json          The packages, and a checksum of each file.

Each run writes a folder with a new name, and then replaces the link with one rename. So concurrent runs need no lock,
which not every shared filesystem has. No file holds an absolute path, so the tools folder can be moved or copied.
"""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from llenvs_ray.core.errors import MachineError
from llenvs_ray.core.files import fsync
from llenvs_ray.runtimes.programs import run
from llenvs_ray.tools import deb
from llenvs_ray.tools.catalog import Tool
from llenvs_ray.tools.index import Package
from llenvs_ray.tools.mirror import Mirror

_MANIFEST = "manifest.json"
_PARALLEL_DOWNLOADS = 4
_KEEP_UNUSED_SECONDS = 7 * 24 * 3600
"""How long a folder without a link is kept. Another node may still be writing it, or running a program from it."""

# The loader, and not the shell, expands $ORIGIN, to the program's folder. A library that the site preloads into every
# program is built for the host's glibc.
_SCRIPT = """#!/bin/sh
unset LD_PRELOAD LD_AUDIT
lib="${{0%/*}}/../{folder}/lib"
exec "$lib/{loader}" --inhibit-cache --library-path '$ORIGIN' "$lib/{program}" "$@"
"""


@dataclass(frozen=True)
class Manifest:
    version: str
    upstream_version: list[int]
    packages: dict[str, str]
    """The checksum of each package, by its name."""
    files: dict[str, str]
    """The checksum of each file, by its path in the installation."""


def installed(tool: Tool, tools_folder: Path) -> Manifest | None:
    """Return the tool's manifest, unless the tool is missing, too old or damaged, as by a purge of scratch space."""
    with suppress(OSError, ValueError, TypeError):
        folder = _link(tool, tools_folder).resolve().parent
        manifest = Manifest(**json.loads((folder / _MANIFEST).read_bytes()))
        is_intact = manifest.files == _checksums(folder) and os.access(folder / tool.name, os.X_OK)
        if is_intact and tuple(manifest.upstream_version) >= tool.min_version:
            return manifest
    return None


def install(tool: Tool, tools_folder: Path, mirror: Mirror, architecture: str) -> Manifest:
    """Install the mirror's version of the tool. If exactly that is installed, download only the index."""
    link, is_published = _link(tool, tools_folder), False
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        (folder := tools_folder / f"{tool.name}-{uuid.uuid4().hex[:8]}").mkdir()
        try:
            packages = _packages(tool, mirror, architecture)
            checksums = {package.name: package.sha256 for package in packages}
            if (current := installed(tool, tools_folder)) and current.packages == checksums:
                return current
            _unpack(tool, packages, mirror, folder)
            _check_that_it_runs(folder / tool.name)
            manifest = Manifest(packages[0].version, [*packages[0].upstream_version], checksums, _checksums(folder))
            (folder / _MANIFEST).write_text(json.dumps(asdict(manifest), indent=1))
            _publish(folder, link)
            is_published = True
            return manifest
        finally:
            # An interrupt can come just after the link has been replaced.
            if not is_published and link.resolve().parent.name != folder.name:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        advice = "Make room, or set LLENVS_RAY_TOOLS to another folder that all nodes see."
        raise MachineError(f"Cannot write to {tools_folder}: {error.strerror or error}. {advice}") from None


def remove_unused(tool: Tool, tools_folder: Path) -> None:
    """Remove the old folders of installations that were replaced, or whose run was killed."""
    current = _link(tool, tools_folder).resolve().parent
    for folder in tools_folder.glob(f"{tool.name}-{'[0-9a-f]' * 8}"):
        with suppress(OSError):
            if folder.name != current.name and time.time() - folder.stat().st_mtime > _KEEP_UNUSED_SECONDS:
                shutil.rmtree(folder)


def _link(tool: Tool, tools_folder: Path) -> Path:
    return tools_folder / "bin" / tool.name


def _packages(tool: Tool, mirror: Mirror, architecture: str) -> list[Package]:
    packages = mirror.index(tool.suite, architecture).with_dependencies(tool.name)
    if packages[0].upstream_version < tool.min_version:
        raise MachineError(
            f"{mirror.name} has {tool.name} {packages[0].version}, but the engine needs "
            f"{'.'.join(map(str, tool.min_version))} or later. Choose another `--mirror`."
        )
    return packages


def _unpack(tool: Tool, packages: Sequence[Package], mirror: Mirror, folder: Path) -> None:
    (target := folder if tool.is_static else folder / "lib").mkdir(exist_ok=True)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        for package, content in zip(packages, pool.map(mirror.download, packages), strict=True):
            try:
                deb.unpack(content, tool.path, target)
            except (ValueError, FileExistsError) as error:
                raise MachineError(f"Cannot unpack {mirror.name}/{package.path}: {error}.") from None
    if not (target / tool.name).is_file():
        raise MachineError(f"The package {tool.name} of {mirror.name} lacks {tool.path}.")
    if not tool.is_static:
        if not (loader := next(target.glob("ld-linux-*"), None)):
            raise MachineError(f"No package that {tool.name} depends on at {mirror.name} has a loader.")
        (folder / tool.name).write_text(_SCRIPT.format(folder=folder.name, loader=loader.name, program=tool.name))
        (folder / tool.name).chmod(0o755)


def _check_that_it_runs(program: Path) -> None:
    try:
        done = run([str(program), "--version"])
    except OSError as error:
        advice = "If its filesystem is mounted noexec, set LLENVS_RAY_TOOLS to another folder."
        raise MachineError(f"{program} does not run: {error.strerror}. {advice}") from None
    if done.returncode:
        raise MachineError(f"{program.name} does not run here: {done.stderr.strip()[-300:] or done.returncode}")


def _publish(folder: Path, link: Path) -> None:
    for path in (*folder.rglob("*"), folder, folder.parent):
        if not path.is_symlink():
            fsync(path)
    with suppress(OSError):  # The installation that is replaced counts as unused from this moment.
        os.utime(link.resolve(strict=True).parent)
    (staged := folder / "link").symlink_to(Path("..", folder.name, link.name))
    staged.replace(link)
    fsync(link.parent)


def _checksums(folder: Path) -> dict[str, str]:
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != _MANIFEST]
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
