"""Copies of task folders in the image store. Whatever plays a task reads its copy, so a later edit changes nothing.

A copy is named by its content. It is made once, and every node reads it from there, so only its path travels with a
rollout.
"""

import atexit
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from llenvs_ray.core.errors import JobError, MachineError
from llenvs_ray.core.ids import digest
from llenvs_ray.tasks.harbor_internals import relocated_task
from llenvs_ray.tasks.images import ImageSource, checksum
from llenvs_ray.tasks.task import Task, load_task

_KEPT_SECONDS = 30 * 24 * 3600
_SEAL = ".checksum"
"""Beside a copy, its checksum. The file's time is when the copy was last loaded."""
_READ_ON_THE_HOST = ("Dockerfile", "docker-compose.yaml")


def from_copy(task: Task, store: Path, *, graded: bool) -> Task:
    """The same task, read from a copy of its folder as it was checksummed."""
    folder = task.harbor.paths.task_dir
    try:
        try:
            copied = _copy_in(_own_folder(store), task)
        except OSError:  # A store that someone else prepared may be read-only. One node can do without it.
            copied = _copy_in(_temporary_store(), task)
    except OSError as error:
        raise MachineError(f"Cannot copy the task {folder} to {store}: {error}. Check `image_store`.") from error
    return _naming(folder, copied, replace(load_task(relocated_task(task.harbor, copied), graded=graded), key=task.key))


def _copy_in(store: Path, task: Task) -> Path:
    folder, linked = task.harbor.paths.task_dir, task.harbor.paths.environment_dir
    # The task's checksum covers neither modes nor an environment that is a link to another folder.
    modes = sorted((str(path.relative_to(folder)), path.lstat().st_mode) for path in _entries(folder, folder))
    home = store / digest(task.key, folder.name, modes, linked.is_symlink() and checksum(linked))
    target = home / "task" / folder.name
    if not _is_whole(home, target):
        with tempfile.TemporaryDirectory(prefix=".", dir=store) as staging:
            (draft := Path(staging, "new", "task")).mkdir(parents=True)
            _copy(folder, draft / folder.name, folder)
            if checksum(folder) != task.key.checksum:
                raise JobError(f"Task {folder} was edited while it was being read. Try again.")
            (draft.parent / _SEAL).write_text(checksum(draft / folder.name))
            if home.exists() and not _is_whole(home, target):  # Clusters purge old files.
                home.rename(Path(staging, "damaged"))
            with suppress(OSError):  # Another process was quicker.
                draft.parent.rename(home)
    os.utime(home / _SEAL)
    return target


def _is_whole(home: Path, target: Path) -> bool:
    return (home / _SEAL).exists() and (home / _SEAL).read_text() == checksum(target)


def _children(folder: Path, task: Path) -> list[Path]:
    """Without the caches that the checksum leaves out, except where an image may be built from them."""
    keeps_caches = folder.is_relative_to(task / "environment")
    return [path for path in folder.iterdir() if path != task / ".git" and (keeps_caches or path.name != "__pycache__")]


def _entries(folder: Path, task: Path) -> list[Path]:
    children = _children(folder, task)
    inner = [child for child in children if child.is_dir() and not child.is_symlink()]
    return children + [entry for child in inner for entry in _entries(child, task)]


def _copy(source: Path, target: Path, task: Path) -> None:
    if source.is_symlink() and (link := _link_in_copy(source, task)):
        target.symlink_to(link)
        return
    if source.is_dir():
        target.mkdir()
        for child in _children(source, task):
            _copy(child, target / child.name, task)
    elif not source.is_file():
        return
    elif os.access(source, os.R_OK):
        shutil.copyfile(source, target)
    else:
        target.touch(0)
        return
    found = source.stat()
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
    target.chmod(stat.S_IMODE(found.st_mode) | (stat.S_IRWXU if target.is_dir() else 0))


def _link_in_copy(link: Path, task: Path) -> str | None:
    """What the link says in the copy, or None if what it leads to must be copied in its place."""
    text, leads_to = os.readlink(link), Path(os.path.realpath(link))
    if not leads_to.exists():
        return text
    if leads_to.is_relative_to(task):
        stays_inside = Path(os.path.normpath(link.parent / text)).is_relative_to(task) and not os.path.isabs(text)
        return text if stays_inside else os.path.relpath(leads_to, link.parent)
    if link == task / "environment":
        return None
    # Any other link to a folder, or absolute link, is for the container to follow.
    is_read_here = link.parent == task or link.name in _READ_ON_THE_HOST or not os.path.isabs(text)
    return None if leads_to.is_file() and is_read_here else text


def _naming(folder: Path, copied: Path, task: Task) -> Task:
    """Messages are to name the folder that the user edits."""

    def named(source: ImageSource) -> ImageSource:
        if not (source.context and source.context.is_relative_to(copied)):
            return source
        return replace(source, copy_of=folder / source.context.relative_to(copied))

    return replace(
        task,
        copy_of=folder,
        image=named(task.image),
        services={name: replace(each, image=each.image and named(each.image)) for name, each in task.services.items()},
        verifiers={number: _naming(folder, copied, verifier) for number, verifier in task.verifiers.items()},
    )


def _own_folder(store: Path) -> Path:
    """No other user can read it, because the copies hold tests and solutions."""
    (folder := store / f"tasks-{os.geteuid()}").mkdir(0o700, parents=True, exist_ok=True)
    _remove_unused(folder)
    return folder.resolve()


@cache
def _remove_unused(folder: Path) -> None:
    for home in folder.iterdir():
        with suppress(OSError):
            last_used = (home / _SEAL if (home / _SEAL).exists() else home).stat().st_mtime
            if last_used < time.time() - _KEPT_SECONDS:
                shutil.rmtree(home)


@cache
def _temporary_store() -> Path:
    folder = tempfile.mkdtemp(prefix="llenvs-ray.tasks.")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder).resolve()
