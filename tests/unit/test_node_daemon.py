"""The node daemon reads what an earlier release left, and keeps no table that grows without end."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from llenvs_ray.node import monitor
from llenvs_ray.runtimes.daemon import settings, sweep
from llenvs_ray.runtimes.launchers.native.supervisor import NativeSupervisor
from llenvs_ray.runtimes.rootfs import cache


def test_a_session_folder_of_an_earlier_release_is_read_and_swept_for_every_launcher(tmp_path, monkeypatch):
    for module in (settings, sweep):
        monkeypatch.setattr(module, "SOCKETS", tmp_path)
    (file := tmp_path / "old/settings.json").parent.mkdir()
    content = {"podman": {"program": ["podman"], "options": []}, "shelf": "/images", "packing": "squash"}
    file.write_text(json.dumps(content := content | {"rootfs_mode": "overlay", "cache_bytes": 1, "rootless": False}))
    found = settings.DaemonSettings.read("old")
    assert found.image_file("a") == Path("/images/a.squash")
    found.write("old")
    assert json.loads(file.read_text()) == content
    names = [kind.__name__ for kind in sweep.supervisor_types("old")]
    assert names == ["NativeSupervisor", "GvisorSupervisor"]
    sweep.record_supervisor_type("old", NativeSupervisor)
    assert sweep.supervisor_types("old") == [NativeSupervisor]


def test_the_cache_forgets_failed_fills_and_the_oldest_idle_mounts(tmp_path, monkeypatch):
    def fail(folder):
        raise OSError("damaged")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "MAX_IDLE_MOUNTS", 2)
    directories = cache.DirectoryCache(100)
    folders = [directories.hold("used" if key == "a" else "idle", key, lambda folder: (folder, 0)) for key in "abcd"]
    with pytest.raises(OSError, match="damaged"):
        directories.hold("idle", "e", fail)
    directories.release({"idle"})
    assert set(Path().iterdir()) == {folders[0], folders[2], folders[3]}


def test_the_monitor_of_a_closed_runtime_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_monitors", {})
    live, closed, new = (SimpleNamespace(scratch=tmp_path / name) for name in ("live", "closed", "new"))
    live.scratch.mkdir()
    kept = monitor.monitor_of(live)
    monitor.monitor_of(closed)
    monitor.monitor_of(new)
    assert set(monitor._monitors) == {live.scratch, new.scratch} and monitor.monitor_of(live) is kept
