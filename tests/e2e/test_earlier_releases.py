"""What an earlier release stored still opens, resumes and restores.

`data/format-1.tar.xz` is the output folder of `earlier_job`, as the code of `RELEASE` wrote it. Its snapshots only fit
the image that they were taken on, so the tests that restore them have that code write them again.
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pyarrow.dataset
import pytest
from support import JobRun, Player, cli, passes_if, scripted, write_task

from llenvs_ray import DatasetReader, State, harbor_restore, harbor_snapshot_restore
from llenvs_ray.dataset.tables import SCHEMAS, state_from
from llenvs_ray.restore.store import SnapshotStore

RELEASE = "fb301eb"
SERVER = "mkfifo /ask /answer; (n=$RANDOM$RANDOM; while read -r _ </ask; do echo $n >/answer; done) &>/dev/null &"
ASK = "timeout 9 sh -c 'echo >/ask; cat /answer'"
TMUX = {"text_exec_mode": "tmux_session"}
STEPS = ("mkdir /w; cd /w; echo kept >a; ln a b; A=kept", "rm /etc/issue; date +%N >stamp", f"{SERVER}\n{ASK} >token")
FINISH = scripted('echo $A >>b; [ "$(xargs <a)" = "kept kept" ] && touch /w/done')


def earlier_job(folder, **params):
    task = write_task(folder / "t", passes_if(f"[ -e /w/done ] && {{ [ ! -e /w/token ] || {ASK} | cmp - /w/token; }}"))
    return JobRun(folder, task, scripted(*STEPS), TMUX | params, branch={"rollouts_per_state": 1, "policy": FINISH})


def test_a_dataset_of_format_1_opens_whole(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "data/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    reader, store = DatasetReader(out := tmp_path / "out"), SnapshotStore(out / "snapshots")
    assert json.loads((out / "manifest.json").read_text())["format_version"] == 1
    for name in SCHEMAS:
        stored = pyarrow.dataset.dataset(out / name).to_table()
        assert reader.table(name).select(stored.column_names).to_pylist() == stored.to_pylist()
    assert reader.table("values")["value"].to_pylist() == [0, 1, 1, 1]
    assert [len(reader.conversation(each.as_py())) > 1 for each in reader.table("rollouts")["rollout_id"]] == [True] * 5

    marks = [state_from(row).checkpoint for row in reader.table("states").sort_by("step").to_pylist()]
    assert [checkpoint.restore.method for checkpoint in marks] == ["snapshot_fs"] * 3 + ["snapshot_exact"]
    assert all(store.blobs.verified(name) for checkpoint in marks for name in store.blobs_of(checkpoint.snapshot_id))

    assert "Finished" in cli("status", out).stdout
    cli("report", out)
    cli("export", out, "--format=trl-stepwise", "--output", labelled := tmp_path / "labels.parquet")
    assert pyarrow.dataset.dataset(labelled).to_table()["values"].to_pylist() == [[1, 1, 1, 0]]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Runs Python on the release's code."""
    code = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE, "llenvs_ray"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"needs the Git history up to {RELEASE}")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    variables = os.environ | {"PYTHONPATH": str(code)}
    return lambda *arguments: subprocess.check_output([sys.executable, *arguments], cwd=code, env=variables, text=True)


@pytest.mark.heavy
@pytest.mark.root
@pytest.mark.parametrize("runtime", ["podman", "gvisor"])
def test_a_job_of_the_release_is_resumed_and_branched_by_snapshots_and_by_replay(release, tmp_path, runtime):
    job = earlier_job(tmp_path, environment_type=runtime)
    release("-m", "llenvs_ray", "run", job.path)
    before = job.table("rollouts")
    job.run("branch.rollouts_per_state=2")
    assert [(row["n"], row["value"]) for row in job.table("values")] == [(2, 0), (2, 1), (2, 1), (2, 1)]
    rows = DatasetReader(job.output).table("rollouts").select(list(before[0])).to_pylist()
    assert all(row in rows for row in before)
    assert {row["restore_method"] for row in rows} - {None, "snapshot_fs"} == {"snapshot_exact"}

    if runtime == "podman":
        job.run("output=replayed", "branch.from=out", "branch.restore=replay", "branch.states=[1, 2]", expect=1)
        values = DatasetReader(tmp_path / "replayed").table("values")
        assert values["value"].to_pylist() == [1, None]


@pytest.mark.heavy
@pytest.mark.root
def test_a_state_that_the_release_saved_from_python_is_restored(release, tmp_path, make_env):
    task, settings = write_task(tmp_path / "t"), TMUX | {"snapshot_artifact_root": str(tmp_path / "kept")}
    program = f"""from llenvs_ray import Action, HarborAdapter
with HarborAdapter().get_environment(dataset_path={str(task)!r}, state_capture_mode="auto", **{settings}) as env:
    env.reset()
    for command in {STEPS}:
        print(env.step(env.state, Action(text=command)).next_state.to_json())"""
    plain, _, serving = map(State.from_json, release("-c", program).splitlines())
    env = make_env(task, **settings)
    for restore, state, check in (
        (harbor_restore, plain, "true"),
        (harbor_snapshot_restore, serving, f"{ASK} | cmp - token"),
    ):
        copy = Player(env, restore(env, state))
        assert copy.info["restore_faithful"] and copy(f"{check} && echo $A $PWD") == "kept /w"
