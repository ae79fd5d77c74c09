"""`llenvs-ray export` filters, splits and refuses synthetic datasets."""

import pyarrow.parquet
from support.commands import command, exported
from support.synthetic_dataset import synthetic_dataset, turns

from llenvs_ray.core.states import Restore


def test_a_steps_label_is_the_value_of_the_state_that_it_led_to(tmp_path):
    with synthetic_dataset(tmp_path, states=[0, 1, 3], rollouts_per_state=1) as author:
        states = author.trajectory("r", turns("a", "b", "c", "d"), reward=0)
        for step, reward in {0: 0, 1: 1, 3: 0.5}.items():
            author.branch(states[step], 0, turns("x"), reward)
    (row,) = exported(tmp_path / "out", tmp_path, "trl-stepwise")
    assert row["completions"] == ["a\ndid a", "b\ndid b\nc\ndid c", "d\ndid d"]
    assert (row["prompt"].strip(), row["labels"], row["values"]) == ("Do the task.", [True, True, False], [1, 0.5, 0])
    assert exported(tmp_path / "out", tmp_path, "trl-stepwise", "--threshold=0.5")[0]["labels"] == [True, False, False]


def test_doubtful_rollouts_are_left_out_unless_asked_for(tmp_path):
    doubts = {
        "errors": {"reward": None, "error": "node_lost", "blame": "machine"},
        "unfaithful": {"restore": Restore("replay", False)},
        "diagnostic": {"diagnostic_feedback": True},
    }
    with synthetic_dataset(tmp_path) as author:
        _, state = author.trajectory("r", turns("a", "b"))
        for index, outcome in enumerate([*doubts.values(), {}]):
            author.branch(state, index, turns("x"), **outcome)
    for index, name in enumerate(doubts):
        options = ["--format=atif", "--output", tmp_path / name, "--include", name]
        output = command("export", tmp_path / "out", *options)
        assert {file.stem for file in (tmp_path / name).iterdir()} == {"r", "r-1-3", f"r-1-{index}"}
        assert all((f"Left out: 1 {other}" in output) == (other != name) for other in doubts)
    assert exported(tmp_path / "out", tmp_path, "trl-stepwise") == []
    assert exported(tmp_path / "out", tmp_path, "trl-stepwise", "--include=diagnostic")


def test_the_sets_are_split_by_task(tmp_path):
    with synthetic_dataset(tmp_path, tasks=10) as author:
        for number in range(30):
            author.trajectory(f"r{number}", turns("a"), reward=1, task=number)
    for form in ("sft", "atif"):
        output = command("export", tmp_path / "out", "--format", form, "--output", tmp_path / form, "--validation=0.2")
        assert "(24 train, 6 validation)" in output
    train, held = (pyarrow.parquet.read_table(tmp_path / f"sft/{name}.parquet") for name in ("train", "validation"))
    assert not set(train["task_name"].to_pylist()) & set(held["task_name"].to_pylist())
    assert {file.stem for file in (tmp_path / "atif/validation").iterdir()} == set(held["rollout_id"].to_pylist())


def test_an_empty_or_unfinished_dataset_exports_what_it_has(tmp_path):
    with synthetic_dataset(tmp_path) as author:
        assert [exported(tmp_path / "out", tmp_path, form) for form in ("sft", "tokens", "trl-stepwise")] == [[]] * 3
        author.branch(author.trajectory("r", turns("a", "b"))[1], 0, turns("x"))
        author.dataset.writer.flush()
        author.trajectory("unstored", turns("a"), reward=1)
        (row,) = exported(tmp_path / "out", tmp_path, "sft")
    assert [message["content"] for message in row["messages"][1:]] == ["a", "did a", "x"]


def test_what_cannot_be_exported_is_named_and_nothing_is_replaced(tmp_path):
    with synthetic_dataset(tmp_path) as author:
        author.trajectory("r", turns("a", "b"), reward=1)
    (tmp_path / "mine.parquet").write_text("mine")
    dataset, before = tmp_path / "out", set(tmp_path.iterdir())

    def refusal(*options, output="new"):
        return command("export", dataset, "--output", tmp_path / output, *options, expect=2)

    assert "has token ids" in refusal("--format=tokens")
    assert "`branch.actions`" in refusal("--format=trl-preference")
    assert "has only one" in refusal("--format=sft", "--validation=0.5")
    assert "should name a folder" in refusal("--format=atif", output="new.parquet")
    assert "exists already" in refusal("--format=sft", output="mine.parquet")
    (steps := next(dataset.glob("steps/part-*"))).write_bytes(b"PAR1")
    assert f"{steps} is damaged" in refusal("--format=sft")
    steps.unlink()
    assert "lacks steps of rollout r" in refusal("--format=sft")
    (dataset / "manifest.json").write_text('{"format_version": 99}')
    assert "manifest.json has format version 99" in refusal("--format=sft")
    assert "manifest.json has format version 99" in command("report", dataset, expect=2)
    assert "holds no dataset" in command("report", tmp_path, expect=2)
    assert set(tmp_path.iterdir()) == before and (tmp_path / "mine.parquet").read_text() == "mine"
