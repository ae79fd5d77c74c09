"""Which tasks of a set can be played, and which can have exact snapshots."""

import pytest
from support.tasks import write_mixed_tasks

from llenvs_ray import HarborAdapter, LlenvsError


@pytest.fixture
def folder(tmp_path):
    return write_mixed_tasks(tmp_path / "set")


def test_a_task_that_needs_a_gpu_keeps_its_index_and_is_refused_by_name(make_env, folder):
    with pytest.warns(UserWarning, match="gpu cannot be used: it needs a GPU"):
        env = make_env(folder)
    assert len(env) == 3 and env.reset(options={"task_index": 2})[1]["task_name"] == "plain"
    with pytest.raises(LlenvsError, match="a GPU"):
        env.reset()
    with pytest.raises(LlenvsError, match="a GPU"):
        make_env(folder, difficulties={"hard"})


@pytest.mark.portable
def test_each_task_says_why_it_can_have_no_exact_snapshot(folder, request):
    def codes(**params):
        found = HarborAdapter().inspect_snapshot_eligibility(dataset_path=folder, **params)
        assert all(each.eligible != bool(each.reason_detail) for each in found)
        return [(each.task_index, each.task_name, each.reason_code) for each in found]

    assert codes() == [(0, "gpu", "unsupported_task"), (1, "pair", None), (2, "plain", None)]
    assert (1, "pair", "multi_container") in codes(environment_type="gvisor")
    assert codes(environment_type="modal", difficulties={"easy"}) == [(0, "plain", "unsupported_runtime")]
    request.getfixturevalue("without_criu")
    assert codes(difficulties={"easy"}) == [(0, "plain", "unsupported_machine")]
