"""Immutable copies of task folders in the image store. Rollouts read the copy, so editing a task cannot affect them.

A copy is named by its content. It is made once and every node reads it from the store, so only its path is sent to
workers.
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

_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_CHECKSUM_FILE = ".checksum"
"""The file next to a copy that holds its checksum. Its modification time is when the copy was last loaded."""
_READ_ON_THE_HOST = ("Dockerfile", "docker-compose.yaml")


def from_copy(task: Task, store: Path, *, graded: bool) -> Task:
    """Return the task as read from a copy of its folder. The copy matches the checksum in the task's key."""
    folder = task.harbor.paths.task_dir
    try:
        try:
            copied = _ensure_copy(_user_folder(store), task)
        # A store that someone else prepared may be read-only. On a single node a temporary folder works as well.
        except OSError:
            copied = _ensure_copy(_temporary_store(), task)
    except OSError as error:
        raise MachineError(f"Cannot copy the task {folder} to {store}: {error}. Check `image_store`.") from error
    return _with_original_folder(
        folder, copied, replace(load_task(relocated_task(task.harbor, copied), graded=graded), key=task.key)
    )


def _ensure_copy(store: Path, task: Task) -> Path:
    folder, linked = task.harbor.paths.task_dir, task.harbor.paths.environment_dir
    # The task's checksum covers neither file modes nor the content of an `environment` that is a symbolic link.
    modes = sorted((str(path.relative_to(folder)), path.lstat().st_mode) for path in _entries(folder, folder))
    entry_folder = store / digest(task.key, folder.name, modes, linked.is_symlink() and checksum(linked))
    target = entry_folder / "task" / folder.name
    if not _is_intact(entry_folder, target):
        with tempfile.TemporaryDirectory(prefix=".", dir=store) as staging:
            (draft := Path(staging, "new", "task")).mkdir(parents=True)
            _copy(folder, draft / folder.name, folder)
            if checksum(folder) != task.key.checksum:
                raise JobError(f"Task {folder} was edited while it was being read. Try again.")
            (draft.parent / _CHECKSUM_FILE).write_text(checksum(draft / folder.name))
            if entry_folder.exists() and not _is_intact(
                entry_folder, target
            ):  # Clusters purge old files, which can damage a copy.
                entry_folder.rename(Path(staging, "damaged"))
            with suppress(OSError):  # Another process has published the same copy first.
                draft.parent.rename(entry_folder)
    os.utime(entry_folder / _CHECKSUM_FILE)
    return target


def _is_intact(entry_folder: Path, target: Path) -> bool:
    return (entry_folder / _CHECKSUM_FILE).exists() and (entry_folder / _CHECKSUM_FILE).read_text() == checksum(target)


def _children(folder: Path, task: Path) -> list[Path]:
    """List a folder without `.git` and `__pycache__`. Caches stay in `environment/`, as a build may use them."""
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
    """Return the link's target in the copy, or None if the link must be replaced by what it points to."""
    text, leads_to = os.readlink(link), Path(os.path.realpath(link))
    if not leads_to.exists():
        return text
    if leads_to.is_relative_to(task):
        stays_inside = Path(os.path.normpath(link.parent / text)).is_relative_to(task) and not os.path.isabs(text)
        return text if stays_inside else os.path.relpath(leads_to, link.parent)
    if link == task / "environment":
        return None
    # The host reads these files. A link to a folder, or any other absolute link, is left for the container to follow.
    is_read_here = link.parent == task or link.name in _READ_ON_THE_HOST or not os.path.isabs(text)
    return None if leads_to.is_file() and is_read_here else text


def _with_original_folder(folder: Path, copied: Path, task: Task) -> Task:
    """Record the original folder in the task and its images, so that messages name the folder that the user edits."""

    def with_original(source: ImageSource) -> ImageSource:
        if not (source.context and source.context.is_relative_to(copied)):
            return source
        return replace(source, original_folder=folder / source.context.relative_to(copied))

    return replace(
        task,
        original_folder=folder,
        image=with_original(task.image),
        services={
            name: replace(each, image=each.image and with_original(each.image)) for name, each in task.services.items()
        },
        verifiers={
            number: _with_original_folder(folder, copied, verifier) for number, verifier in task.verifiers.items()
        },
    )


def _user_folder(store: Path) -> Path:
    """Return this user's folder of copies. Other users cannot read it, because it holds tests and solutions."""
    (folder := store / f"tasks-{os.geteuid()}").mkdir(0o700, parents=True, exist_ok=True)
    _remove_unused(folder)
    return folder.resolve()


@cache
def _remove_unused(folder: Path) -> None:
    for entry_folder in folder.iterdir():
        with suppress(OSError):
            last_used = (
                (entry_folder / _CHECKSUM_FILE if (entry_folder / _CHECKSUM_FILE).exists() else entry_folder)
                .stat()
                .st_mtime
            )
            if last_used < time.time() - _MAX_UNUSED_SECONDS:
                shutil.rmtree(entry_folder)


@cache
def _temporary_store() -> Path:
    folder = tempfile.mkdtemp(prefix="llenvs-ray.tasks.")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder).resolve()
