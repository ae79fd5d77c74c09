"""The order of writes, on real Parquet, with a crash injected at every rename."""

import itertools
import shutil
from contextlib import contextmanager, suppress

import duckdb
import pyarrow.dataset
import pytest
from support.synthetic_dataset import Author, synthetic_dataset, turns
from support.tasks import write_task

from llenvs_ray.core.config import Job
from llenvs_ray.core.errors import JobError, MachineError
from llenvs_ray.core.records import Turn
from llenvs_ray.core.rollouts import Rollout, RolloutSpec
from llenvs_ray.core.states import NO_CHECKPOINT, SavedState, StateKey
from llenvs_ray.dataset import folder
from llenvs_ray.dataset.reader import Reader
from llenvs_ray.dataset.tables import SCHEMAS
from llenvs_ray.jobs.output import open_output
from llenvs_ray.tasks.catalog import Catalog
from llenvs_ray.tasks.task import load_task


@pytest.fixture
def catalog(tmp_path):
    return Catalog((load_task(write_task(tmp_path / "t")),), {})


def job_at(output):
    return Job(output=output, environment={"name": "set"}, policy={"type": "oracle"}, branch={"states": "all"})


def fill(job, catalog):
    task, turn = catalog.tasks[0].key, Turn("ls", "a\0b", 0)
    with open_output(job, catalog) as dataset:
        state = None
        for step in range(3):
            state = SavedState(StateKey(f"s{step}", task, "collect", step), state, state and turn, NO_CHECKPOINT)
            if state.key not in dataset.checkpoints:
                dataset.add_state(state)
            if f"b{step}" not in column(job, "rollouts", "rollout_id"):
                spec = RolloutSpec(f"b{step}", task, "p", 0, state.key)
                dataset.add_rollout(Rollout(spec, "submitted", reward=1, first_step=step, turns=(turn,)))
            dataset.writer.flush()


def column(job, table, name):
    return sorted(pyarrow.dataset.dataset(job.output / table).to_table()[name].to_pylist())


@contextmanager
def crashing_after(n_writes, monkeypatch):
    """Yields a list with the number of writes that are left, which is negative after a crash."""
    left = [n_writes]

    def failing(source, target, publish=folder.publish):
        left[0] -= 1
        if left[0] < 0:
            raise OSError(28, "No space left on device")
        publish(source, target)

    with monkeypatch.context() as patch, suppress(MachineError):
        patch.setattr(folder, "publish", failing)
        yield left


def test_a_crash_at_any_write_loses_no_row_and_repeats_none(tmp_path, catalog, monkeypatch):
    for budget in itertools.count():
        job = job_at(tmp_path / str(budget))
        with crashing_after(budget, monkeypatch) as left:
            fill(job, catalog)
        if budget > 4:
            assert set(column(job, "rollouts", "state_id")) <= set(column(job, "states", "state_id"))
        fill(job, catalog)
        assert column(job, "rollouts", "state_id") == column(job, "states", "state_id") == ["s0", "s1", "s2"]
        assert column(job, "steps", "rollout_id") == ["b0", "b1", "b2", "collect", "collect"]
        assert column(job, "values", "n") == [1, 1, 1]
        if left[0] >= 0:
            break
    assert budget > 15


def test_a_crash_at_any_write_of_a_move_leaves_all_of_the_task_or_none_and_spares_the_others(tmp_path, monkeypatch):
    catalog = Catalog(tuple(load_task(write_task(tmp_path / name)) for name in "ab"), {})
    moved, _ = tasks = [task.key for task in catalog.tasks]
    with open_output(job_at(tmp_path / "before"), catalog) as dataset:
        author = Author(dataset, tasks)
        for names in (["a1", "b1"], ["a2"]):
            for name in names:
                _, state = author.trajectory(name, turns("x", "y"), task="ab".index(name[0]))
                author.branch(state, 0, turns("z"))
            dataset.writer.flush()
    tables, outcomes = ("states", "rollouts", "steps", "values"), []
    before = {table: column(job_at(tmp_path / "before"), table, "rollout_id") for table in tables}
    for budget in itertools.count():
        job = job_at(shutil.copytree(tmp_path / "before", tmp_path / str(budget)))
        with open_output(job, catalog) as dataset, crashing_after(budget, monkeypatch) as left:
            dataset.move_task(moved, "refused")
        assert list(Reader(job.output).histories())
        outcomes.append(has_moved := moved in dataset.folder.read_moves())
        assert (moved in {state.task for state in dataset.folder.read_checkpoints()}) != has_moved
        with open_output(job, catalog) as resumed:
            assert [(move.reason, move.discarded_rollouts) for move in resumed.moves.values()] == [
                ("refused", 4)
            ] * has_moved
        for table, ids in before.items():
            retracted = [each for each in ids if has_moved and each.startswith("a")]
            assert column(job, table, "rollout_id") == [each for each in ids if each not in retracted]
            if has_moved and table != "values":
                assert column(job, f"retried/{table}", "rollout_id") == retracted
        if left[0] >= 0:
            break
    assert outcomes.count(True) > 15 and not outcomes[0]


def test_a_large_batch_is_one_file_in_order_and_only_changed_values_are_written_again(tmp_path):
    with synthetic_dataset(tmp_path, rollouts_per_state=1300) as author:
        (state,) = author.trajectory("r", turns("ls"))
        author.dataset.writer.flush()
        before = {file: file.stat().st_ino for file in tmp_path.glob("out/*/*.parquet")}
        for index in range(1300):
            spec = RolloutSpec(f"b{index}", state.task, "p", index, state)
            author.dataset.add_rollout(Rollout(spec, "submitted", reward=index % 4 / 4, turns=(*turns("a", "b"),)))
    written = [file for file in tmp_path.glob("out/*/*.parquet") if file.stat().st_ino != before.get(file)]
    assert sorted(file.parent.name for file in written) == ["advantages", "rollouts", "steps", "values"]
    tables = {file.parent.name: pyarrow.dataset.dataset(file).to_table().to_pydict() for file in written}
    assert tables["rollouts"]["rollout_index"] == list(range(1300)) and tables["steps"]["action"] == ["a", "b"] * 1300
    assert (tables["values"]["n"], tables["values"]["value"]) == ([1300], [0.375])


def test_large_rows_are_stored_early_and_their_values_follow_with_the_period(tmp_path, monkeypatch):
    monkeypatch.setattr("llenvs_ray.dataset.writer._FLUSH_SECONDS", (1e9, 1e9))
    monkeypatch.setattr("llenvs_ray.dataset.writer._FLUSH_CHARS", 1000)
    job = job_at(tmp_path / "out")
    with synthetic_dataset(tmp_path) as author:
        (state,) = author.trajectory("r", turns("ls"))
        author.branch(state, 0, turns("a" * 1000))
        assert column(job, "rollouts", "rollout_id") == ["r", "r-0-0"] and column(job, "values", "n") == []
    assert column(job, "values", "n") == [1]


def test_values_never_count_a_rollout_whose_batch_was_lost(tmp_path, monkeypatch):
    def refusing_rollouts(source, target, publish=folder.publish):
        if target.parent.name == "rollouts":
            raise OSError(28, "No space left on device")
        publish(source, target)

    monkeypatch.setattr("llenvs_ray.dataset.writer._FLUSH_SECONDS", (1e9, 1e9))
    monkeypatch.setattr("llenvs_ray.dataset.writer._FLUSH_CHARS", 1000)
    with pytest.raises(MachineError), synthetic_dataset(tmp_path) as author:
        (state,) = author.trajectory("r", turns("ls"))
        author.branch(state, 0, turns("a" * 1000))
        monkeypatch.setattr(folder, "publish", refusing_rollouts)
        author.branch(state, 1, turns("b" * 1000))
    assert sum(column(job_at(tmp_path / "out"), "values", "n")) <= 1


def test_tables_with_no_rows_open(tmp_path, catalog):
    with open_output(job := job_at(tmp_path / "out"), catalog):
        for table, schema in SCHEMAS.items():
            assert duckdb.sql(f"from '{job.output}/{table}/*.parquet'").columns == schema.names
            assert pyarrow.dataset.dataset(job.output / table).schema == schema


def test_resuming_removes_snapshot_files_that_no_state_names(tmp_path, catalog):
    fill(job := job_at(tmp_path / "out"), catalog)
    (job.output / "snapshots/orphan.tar").touch()
    fill(job, catalog)
    assert list((job.output / "snapshots").iterdir()) == []


def test_a_damaged_file_is_named(tmp_path, catalog):
    fill(job := job_at(tmp_path / "out"), catalog)
    damaged = next((job.output / "rollouts").glob("part-*"))
    damaged.write_bytes(b"PAR1")
    with pytest.raises(JobError, match=damaged.name):
        fill(job, catalog)
