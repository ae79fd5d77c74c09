"""The exports, and the reader under them."""

import json

import pyarrow.parquet
import pytest
from harbor.utils.trajectory_validator import TrajectoryValidator
from imagined import imagined, turns
from model_server import ModelServer, completion, steps_taken
from support import JobRun, passes_if, write_task
from typer.testing import CliRunner

from llenvs_ray import DatasetReader, LlenvsError
from llenvs_ray.cli.app import app
from llenvs_ray.core.records import Restore


def command(*arguments, expect=0):
    """In this process, which has its imports already."""
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done.output


def exported(dataset, folder, form, *options):
    (file := folder / "export.parquet").unlink(missing_ok=True)
    command("export", dataset, "--format", form, "--output", file, *options)
    return pyarrow.parquet.read_table(file).to_pylist()


def atif_files(dataset, folder):
    command("export", dataset, "--format", "atif", "--output", folder)
    for file in (files := sorted(folder.glob("*.json"))):
        assert (validator := TrajectoryValidator()).validate(file), validator.get_errors()
    return {file.stem: json.loads(file.read_bytes()) for file in files}


def respond(request):
    """A token is a byte. The model shows two turns of history at most, so its fourth prompt starts anew."""
    hidden = "not shown" in request["messages"][1]["content"]
    text = "SUBMIT" if hidden else ["touch /good", "echo one", "echo two"][steps_taken(request)]
    prompt = "".join(f"<{message['role']}>{message['content']}" for message in request["messages"]) + "<assistant>"
    reply = completion(text) | {"prompt_token_ids": list(prompt.encode())}
    reply["choices"][0] |= {"token_ids": list(text.encode()), "logprobs": {"content": [{"logprob": -1}] * len(text)}}
    return reply


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("played")
    with ModelServer() as server:
        server.respond = respond
        branch = {"states": [1], "rollouts_per_state": 4, "actions": {"given": ["rm /good", "true"]}}
        job = JobRun(
            folder, write_task(folder / "t", passes_if("[ -f /good ]")), server.policy | {"history": 2}, branch=branch
        )
        job.run()
        job.sent = [request["messages"] for request in server.requests]
    return job


def said(text):
    return {"role": "assistant", "content": text}


def ids_of(job, **where):
    return {row["rollout_id"] for row in job.table("rollouts", **where)}


def test_the_mask_covers_what_the_policy_sampled_in_that_rollout_and_a_rewrite_splits_the_sample(job, tmp_path):
    rows = exported(job.output, tmp_path, "tokens")
    for wanted, expected in [
        (ids_of(job, kind="collect"), ["touch /goodecho oneecho two", "SUBMIT"]),
        (ids_of(job, kind="branch", arm=None), ["echo oneecho two", "SUBMIT"]),
        (ids_of(job, arm="given-0"), ["echo two", "SUBMIT"]),
    ]:
        own = [row for row in rows if row["rollout_id"] == min(wanted)]
        masked = [zip(row["response_ids"], row["response_mask"], strict=True) for row in own]
        assert [bytes(token for token, counts in pairs if counts).decode() for pairs in masked] == expected
    prompts = {"".join(f"<{m['role']}>{m['content']}" for m in messages) + "<assistant>" for messages in job.sent}
    for row in rows:
        whole = bytes(row["prompt_ids"] + row["response_ids"]).decode()
        assert whole.removesuffix("SUBMIT").removesuffix("echo two") in prompts
        assert row["response_logprobs"] == [-counts for counts in row["response_mask"]]
        assert row["reward_score"] == (row["rollout_id"] not in ids_of(job, arm="given-0"))


def test_sft_has_the_messages_that_were_sent_of_rollouts_that_passed(job, tmp_path):
    rows = exported(job.output, tmp_path, "sft")
    assert {row["rollout_id"] for row in rows} == ids_of(job, reward=1)
    assert all(row["prompt"] in job.sent and row["messages"] == row["prompt"] + row["completion"] for row in rows)
    assert all(row["message_mask"] == [False] * len(row["prompt"]) + [True] for row in rows)
    forced = [row for row in rows if row["rollout_id"] == min(ids_of(job, arm="given-1"))]
    assert [(row["step"], row["completion"]) for row in forced] == [(2, [said("echo two")]), (3, [said("SUBMIT")])]
    assert len(exported(job.output, tmp_path, "sft", "--only=collect")) == 4
    assert len(exported(job.output, tmp_path, "sft", "--min-reward=0")) == 4 + 4 * 3 + 8 * 2


def test_a_given_command_is_written_as_the_prompt_asks(job, tmp_path):
    (pair,) = exported(job.output, tmp_path, "trl-preference")
    assert (pair["chosen"], pair["rejected"]) == ([said("```bash\ntrue\n```")], [said("```bash\nrm /good\n```")])
    assert pair["prompt"] in job.sent


def test_atif_passes_harbors_validator_and_marks_a_prefix_as_copied(job, tmp_path):
    documents = atif_files(job.output, tmp_path / "atif")
    assert documents.keys() == ids_of(job)
    for name, copied in [(min(ids_of(job, kind="collect")), 0), (min(ids_of(job, arm="given-0")), 3)]:
        steps = documents[name]["steps"]
        assert [step.get("is_copied_context", False) for step in steps] == [n < copied for n in range(6)]
    assert steps[3]["tool_calls"][0]["arguments"] == {"command": "rm /good"}
    assert ["metrics" in step for step in steps] == [False] * 4 + [True] * 2


def test_the_reader_gives_tables_and_a_branchs_whole_conversation(job):
    reader = DatasetReader(str(job.output))
    assert reader.table("rollouts").num_rows == 13 and reader.table("q_values")["q"].to_pylist() == [0, 1]
    messages = reader.conversation(min(ids_of(job, arm="given-0")))
    assert [m["content"] for m in messages[2::2]] == ["touch /good", "rm /good", "echo two", "SUBMIT"]
    assert messages[:6] in job.sent
    for call, words in [(reader.table, "Its tables are"), (reader.conversation, "no finished rollout")]:
        with pytest.raises(LlenvsError, match=words):
            call("other")


def test_a_steps_label_is_the_value_of_the_state_that_it_led_to(tmp_path):
    with imagined(tmp_path, states=[0, 1, 3], rollouts_per_state=1) as author:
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
    with imagined(tmp_path) as author:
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
    with imagined(tmp_path, tasks=10) as author:
        for number in range(30):
            author.trajectory(f"r{number}", turns("a"), reward=1, task=number)
    for form in ("sft", "atif"):
        output = command("export", tmp_path / "out", "--format", form, "--output", tmp_path / form, "--validation=0.2")
        assert "(24 train, 6 validation)" in output
    train, held = (pyarrow.parquet.read_table(tmp_path / f"sft/{name}.parquet") for name in ("train", "validation"))
    assert not set(train["task_name"].to_pylist()) & set(held["task_name"].to_pylist())
    assert {file.stem for file in (tmp_path / "atif/validation").iterdir()} == set(held["rollout_id"].to_pylist())


def test_an_empty_or_unfinished_dataset_exports_what_it_has(tmp_path):
    with imagined(tmp_path) as author:
        assert [exported(tmp_path / "out", tmp_path, form) for form in ("sft", "tokens", "trl-stepwise")] == [[]] * 3
        author.branch(author.trajectory("r", turns("a", "b"))[1], 0, turns("x"))
        author.dataset.flush()
        author.trajectory("unstored", turns("a"), reward=1)
        (row,) = exported(tmp_path / "out", tmp_path, "sft")
    assert [message["content"] for message in row["messages"][1:]] == ["a", "did a", "x"]


def test_what_cannot_be_exported_is_named_and_nothing_is_replaced(tmp_path):
    with imagined(tmp_path) as author:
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
