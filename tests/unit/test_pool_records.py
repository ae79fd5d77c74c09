"""What a pool stores survives a crash at any point once, and its values and its prompts follow their rules."""

import dataclasses
import inspect
from contextlib import closing, suppress

import pytest

import llenvs_ray_client
from llenvs_ray.api import pool
from llenvs_ray.core.config import Job
from llenvs_ray.core.records import TaskKey, Turn
from llenvs_ray.core.rollouts import Rollout, RolloutSpec
from llenvs_ray.core.states import NO_CHECKPOINT, state_after
from llenvs_ray.dataset.folder import DatasetFolder
from llenvs_ray.dataset.tables import rollout_row
from llenvs_ray.env.caller import Prompt
from llenvs_ray.groups import results
from llenvs_ray.groups.dialogue import Dialogue
from llenvs_ray.groups.record import Record
from llenvs_ray.groups.requests import Reply

TASK = TaskKey("t", "")


def opened(path):
    job = {"output": path, "environment": {"params": {"dataset_path": "t"}}, "policy": {"type": "caller"}}
    (folder := DatasetFolder(path)).prepare("{}")
    return closing(Record(Job.model_validate(job), folder, {TASK}))


def play(record, name, start=None, *, group=None, index=0, reward=1):
    """Stores a rollout of two steps, and returns the state between them."""
    turn = Turn(name, "\N{SNOWMAN}", 0)
    state = state_after(start or state_after(None, None, NO_CHECKPOINT, TASK, name), turn, NO_CHECKPOINT, TASK, name)
    spec = RolloutSpec(name, TASK, "p", index, start and start.key)
    row = rollout_row(Rollout(spec, "submitted", reward=reward, first_step=state.step, turns=(turn,)))
    row |= {"group_id": group or name, "revision": None, "mixed_revisions": False}
    record.add(row, state, state.step, [turn], is_moved=False)
    return state


def column(record, table, name):
    return sorted(row[name] for row in record.folder.read(table, derived=True))


@pytest.mark.parametrize("n_writes", range(7))
async def test_a_crash_after_any_write_loses_nothing_and_doubles_nothing(tmp_path, monkeypatch, n_writes):
    writes, replacing = iter(range(n_writes)), DatasetFolder._replacing

    def crashing(folder, target):
        if next(writes, None) is None:
            raise InterruptedError
        return replacing(folder, target)

    with opened(tmp_path) as record, monkeypatch.context() as patch:
        state = play(record, "b", play(record, "a"))
        with next(tmp_path.glob("journal/*")).open("a") as journal:
            journal.write('[[[{"state_id": "torn')
        patch.setattr(DatasetFolder, "_replacing", crashing)
        with pytest.raises(InterruptedError):
            await record.flush()
    with opened(tmp_path) as record:
        await record.flush()
        assert column(record, "rollouts", "rollout_id") == ["a", "b"] and column(record, "values", "n") == [1]
        assert column(record, "steps", "action") == [*"aabb"] and column(record, "states", "step") == [0, 1, 2]
        assert record.states.get(state.key.state_id).prefix == state.prefix


async def test_a_group_counts_in_the_order_of_its_indices_also_after_a_restart(tmp_path):
    with opened(tmp_path) as record:
        state = play(record, "a")
        for index, reward in ((2, 0), (0, 1)):
            play(record, f"b{index}", state, group="b", index=index, reward=reward)
        await record.flush()
        assert column(record, "values", "value") == [1]
    with opened(tmp_path) as record:
        play(record, "b1", state, group="b", index=1, reward=0.5)
        await record.flush()
        assert (column(record, "values", "value"), column(record, "values", "n")) == ([0.5], [3])


def test_a_prompt_that_is_asked_again_keeps_its_number_or_its_answer_unless_it_has_changed():
    dialogue, lost, sent = Dialogue(), [], []
    first, other = (Prompt(0, [{"role": "user", "content": text}], None, None, 1) for text in "ab")
    dialogue.ask(first, lost.append)
    dialogue.ask(first, sent.append)
    dialogue.reply(Reply(number=0, message="ls"))
    dialogue.ask(first, sent.append)
    assert not (lost or dialogue.prompt) and [each.message for each in sent] == [{"content": "ls"}] * 2
    dialogue.ask(other, lost.append)
    dialogue.reply(Reply(number=0, message="ls"))
    assert not lost and dialogue.prompt.number == 1


def interface(kind):
    methods = {name: each for name, each in inspect.getmembers(kind, callable) if not name.startswith("_")}
    for name in ("open", "close", "from_folder"):
        with suppress(KeyError):
            del methods[name]
    return {
        name: [(p.name, p.default, p.kind) for p in inspect.signature(each).parameters.values()]
        for name, each in methods.items()
    }


def test_the_pool_and_both_clients_have_the_same_methods_and_results():
    client = llenvs_ray_client
    assert interface(pool.RolloutPool) == interface(client.AsyncClient) == interface(client.Client) != {}
    assert interface(pool.PoolEpisode) == interface(client.AsyncEpisode) == interface(client.Episode) != {}
    assert pool.Start.__annotations__.keys() == client.protocol.Start.__annotations__.keys()
    for ours, theirs in ((results.RolloutResult, client.Rollout), (results.StartState, client.StartState)):
        assert [each.name for each in dataclasses.fields(ours)] == [each.name for each in dataclasses.fields(theirs)]
