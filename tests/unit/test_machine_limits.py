"""The engine recognises the limits that cgroups and the kernel set."""

import pytest
from support.files import write_files

from llenvs_ray.core.errors import MachineError
from llenvs_ray.node import memory
from llenvs_ray.runtimes.podman import limits
from llenvs_ray.runtimes.quotas import raise_if_at_a_limit


def test_cgroups_v2_tell_a_containers_own_limit_from_the_nodes(tmp_path, monkeypatch):
    job = {"memory.max": "1000", "memory.current": "900", "memory.stat": "active_file 100\ninactive_file 200\n"}
    write_files(tmp_path, job | {"c/memory.max": f"{2**20}", "c/memory.events": "oom 0\noom_kill 0\n"})
    monkeypatch.setattr(memory, "cgroup_of", lambda pid, _: tmp_path / ("c" if pid == 7 else "engine"))
    monkeypatch.setattr(memory, "_cgroup_of_process", lambda _: tmp_path / "engine")
    group = memory.MemoryCgroup(7, 1)
    assert memory.memory_level(group.limited_by) == (400, 1000) and not group.has_new_kills()
    for own, kills in ((0, 1), (1, 2)):
        (tmp_path / "c/memory.events").write_text(f"oom {own}\noom_kill {kills}\n")
        assert (group.has_new_kills(), group.has_new_kills(), group.has_hit_own_limit()) == (True, False, bool(own))


def test_the_keyring_quota_is_named():
    """As runc words it. Using up a user's real quota would fail every other test that runs meanwhile."""
    with pytest.raises(MachineError, match=r"kernel\.keys\.maxkeys"):
        raise_if_at_a_limit(
            "runc create failed: unable to join session keyring: unable to create session key: disk quota exceeded"
        )


def test_a_user_has_the_delegated_controllers_only_with_a_session_bus(tmp_path, monkeypatch):
    write_files(tmp_path, {"user.slice/user-7.slice/user@7.service/cgroup.controllers": "memory pids\n"})
    with monkeypatch.context() as patch:
        patch.setattr(limits, "_CGROUPS", tmp_path)
        patch.setattr("os.geteuid", lambda: 7)
        patch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
        assert limits.unenforced.__wrapped__() == {"cpu", "memory", "pids"}
        (tmp_path / "bus").touch()
        assert limits.unenforced.__wrapped__() == {"cpu"}
