"""A large upper directory is walked only after a change, or where inotify cannot vouch for it."""

import os
from pathlib import Path

import pytest
from support.files import write_files

from llenvs_ray.runtimes.rootfs import changes
from llenvs_ray.runtimes.rootfs.inotify import Inotify, WatchGroup
from llenvs_ray.runtimes.rootfs.upper import WATCHED_FROM_ENTRIES, UpperDirectory


@pytest.fixture
def walks(monkeypatch):
    walked, entries = [], changes.entries
    monkeypatch.setattr(changes, "entries", lambda *arguments: walked.append(arguments[0]) or entries(*arguments))
    return walked


def indexed(folder, inotify, files=WATCHED_FROM_ENTRIES):
    write_files(folder, {f"{number % 10}/{number}": "" for number in range(files)})
    (upper := UpperDirectory(folder, folder, "user.overlay.", inotify)).index(None)
    return upper


def test_only_the_directory_that_changed_is_walked_again(tmp_path, walks):
    inotify = Inotify()
    busy, quiet = indexed(tmp_path / "busy", inotify), indexed(tmp_path / "quiet", inotify)
    for name in ("first", "second"):
        walks.clear()
        (tmp_path / "quiet/0/0").read_text()
        (tmp_path / "busy/3" / name).touch()
        assert f"./3/{name}" in busy.index(None) and busy.index(None) is busy.index(None)
        assert quiet.index(None) and walks == [tmp_path / "busy"]


def test_a_small_directory_takes_no_watch_and_one_that_gets_too_few_gives_them_back(tmp_path, walks):
    inotify = Inotify(most_watches=15)
    folders = {"small": 20, "watched": WATCHED_FROM_ENTRIES, "refused": WATCHED_FROM_ENTRIES}
    uppers = [indexed(tmp_path / name, inotify, files) for name, files in folders.items()]
    for number in range(20):
        walks.clear()
        (tmp_path / f"refused/{number % 10}/new{number}").touch()
        assert f"./{number % 10}/new{number}" in [upper.index(None) for upper in uppers][2]
        assert walks == [tmp_path / "small", tmp_path / "refused"]
    inotify.restart(other := WatchGroup())
    for folder in range(4):
        inotify.watch(other, f"{tmp_path}/small/{folder}")
    assert inotify.is_quiet(other)


def test_a_change_whose_event_is_lost_in_a_full_queue_is_found(tmp_path):
    events = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    inotify = Inotify(most_watches=events)
    upper = indexed(tmp_path / "upper", inotify)
    for _ in range(events // 2 + 1):  # A watch gives two events: the change, and its own end.
        inotify.watch(WatchGroup(), str(tmp_path))
        os.utime(tmp_path)
    for name in ("lost", "next"):
        (tmp_path / "upper/3" / name).touch()
        assert f"./3/{name}" in upper.index(None)
