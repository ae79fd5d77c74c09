"""A folder has one writer, whether or not each node's filesystem allows `flock`."""

import fcntl

import pytest

from llenvs_ray.core import locks
from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import JobError, MachineError, SnapshotError
from llenvs_ray.dataset.folder import DatasetFolder

ENOTSUPP = 524


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.3)
    monkeypatch.setattr(locks, "_TAKEOVER_SECONDS", 0.3)


@pytest.fixture
def refuse_flock(monkeypatch):
    def flock(*_):
        raise OSError(ENOTSUPP, "Unknown error 524")

    return lambda: monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("first_has_flock", [True, False])
def test_a_second_writer_without_flock_is_refused_until_the_first_has_ended(tmp_path, refuse_flock, first_has_flock):
    if not first_has_flock:
        refuse_flock()
    with DatasetFolder(tmp_path).locked():
        refuse_flock()
        with pytest.raises(JobError, match="Another run is writing"), DatasetFolder(tmp_path).locked():
            pass
    with (second := DatasetFolder(tmp_path)).locked():
        second.prepare("{}")
    assert second.has_manifest


def test_a_silent_writer_is_replaced_and_can_then_write_nothing(tmp_path, refuse_flock, monkeypatch):
    refuse_flock()
    with (first := DatasetFolder(tmp_path)).locked():
        first.prepare("{}")
        monkeypatch.setattr("filelock._soft._lease.touch", lambda *_, **__: None)
        with (second := DatasetFolder(tmp_path)).locked():
            second.write_json("usage.json", {"by": "second"})
            with pytest.raises(MachineError, match="took over"):
                first.write_json("usage.json", {"by": "first"})
    assert first.read_json("usage.json") == {"by": "second"}


def test_a_quota_holds_without_flock(tmp_path, refuse_flock):
    refuse_flock()
    (store := BlobStore(tmp_path, quota=15)).put([b"0123456789"], ".tar")
    with pytest.raises(SnapshotError, match="quota"):
        store.put([b"9876543210"], ".tar")
