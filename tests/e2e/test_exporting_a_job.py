"""The exports and the reader give what a real job's model was sent and what it replied."""

import pytest
from support.commands import atif_files, exported
from support.jobs import JobRun
from support.model_server import ModelServer, completion, steps_taken
from support.tasks import passes_if, write_task

from llenvs_ray import DatasetReader, LlenvsError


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
