"""The pool's promises to its callers, on workers that a test drives by hand."""

import asyncio
import itertools

import pytest
from support.fakes import FakeWorkers, NamedRequest, prepared_task, state_after
from support.tasks import write_task

from llenvs_ray.actors.events import (
    AttemptCancelled,
    AttemptLost,
    ClusterFailed,
    Notice,
    RequestFailed,
    StateSaved,
    TokensUsed,
)
from llenvs_ray.core.errors import ActorLostError, JobError, MachineError
from llenvs_ray.scheduler.batch import Callbacks
from llenvs_ray.scheduler.pool import WorkerPool

LOST = AttemptLost, ActorLostError("It died.")


@pytest.fixture
def prepared(tmp_path):
    return prepared_task(write_task(tmp_path / "t"))


@pytest.fixture
def workers():
    return FakeWorkers()


def pool_on(workers, slots=2, notify=print):
    return WorkerPool(workers, notify, max_containers=slots)


def submit(pool, prepared, *names, **fields):
    return [pool.submit(NamedRequest(prepared=prepared, name=name, **fields)) for name in names]


async def test_requests_run_in_order_within_the_limit_on_workers_that_start_once(workers, prepared):
    async with pool_on(workers) as pool:
        assert workers.starts == 0
        a, b, c = submit(pool, prepared, "a", "b", "c")
        assert await workers.settled() == ["a", "b"]
        assert await workers.end("b") == ["a", "c"] and b.result() == "b" and not a.done()
        await workers.end("a")
        await workers.end("c")
        pool.set_max_containers(3)
        unfinished = submit(pool, prepared, "d", "e", "f", "g")
        assert await workers.settled() == ["d", "e", "f"] and c.result() == "c"
    assert (workers.starts, workers.stops) == (1, 1) and all(result.exception() for result in unfinished)


async def test_a_failure_is_that_of_one_request_and_the_pool_goes_on(workers, prepared):
    pool = pool_on(workers)
    bad, good, later = submit(pool, prepared, "bad", "good", "later")
    await workers.settled()
    assert await workers.end("bad", RequestFailed, JobError("No such model.")) == ["good", "later"]
    await workers.end("good")
    assert isinstance(bad.exception(), JobError) and good.result() == "good" and not later.done() and not pool.error


async def test_a_lost_attempt_is_tried_again_first_and_at_last_gives_an_error_result(workers, prepared):
    (result, _) = submit(pool_on(workers, slots=1), prepared, "a", "b")
    await workers.settled()
    assert [await workers.end("a", *LOST) for _ in range(3)] == [["a"], ["a"], ["b"]]
    assert result.result() == "a: actor_lost at attempt 3"


async def test_a_cancelled_request_never_starts_or_keeps_its_slot_until_its_containers_are_gone(workers, prepared):
    pool = pool_on(workers, slots=1)
    running, queued, last = submit(pool, prepared, "running", "queued", "last")
    await workers.settled()
    running.cancel(), queued.cancel()
    clearing_up = asyncio.create_task(pool.cancelled_work_ended())
    assert await workers.settled() == ["running"] and workers.cancelled == ["running"] and not clearing_up.done()
    assert await workers.end("running", AttemptCancelled) == ["last"] and clearing_up.done() and not last.done()


async def test_a_cancelled_request_is_not_tried_again(workers, prepared):
    (result,) = submit(pool_on(workers), prepared, "a")
    await workers.settled()
    result.cancel()
    await workers.settled()
    assert await workers.end("a", *LOST) == []


@pytest.mark.parametrize("resumes", [True, False])
async def test_a_branch_saves_states_under_its_start_and_a_retry_resumes_or_starts_over(workers, prepared, resumes):
    start, saved = state_after("one"), []
    pool_on(workers).submit(
        NamedRequest(prepared=prepared, name="a", start=start, resumes="from_last_state" if resumes else "never"),
        saved.append,
    )
    await workers.settled()
    ticket = workers.running["a"].ticket
    workers.emit([StateSaved(ticket, state_after("one", "two")), StateSaved(ticket, state_after("one", "two", "3"))])
    assert saved[1].path[1:] == [start, *saved] and [turn.observation for turn in saved[1].prefix] == [
        "one",
        "two",
        "3",
    ]
    await workers.end("a", *LOST)
    assert workers.running["a"].request.start is (saved[1] if resumes else start)


async def test_a_batch_draws_its_requests_lazily_and_its_tasks_take_turns(workers, prepared, tmp_path):
    drawn, finished, other = [], [], prepared_task(write_task(tmp_path / "other"))

    def endless(prepared):
        for number in itertools.count():
            drawn.append(number)
            yield NamedRequest(prepared=prepared, name=f"{prepared.task.key.name}-{number}")

    with pool_on(workers).open_batch(Callbacks(lambda _, name: finished.append(name))) as batch:
        batch.submit(prepared, endless(prepared))
        batch.submit(other, endless(other))
        for _ in range(100):
            await workers.end((await workers.settled())[0])
    assert sorted(finished) == sorted(f"{task}-{number}" for task in ("t", "other") for number in range(50))
    assert len(drawn) < 110


async def test_a_halted_batch_reports_what_runs_and_starts_nothing_more(workers, prepared):
    finished, pool = [], pool_on(workers)
    batch = pool.open_batch(Callbacks(lambda _, name: finished.append(name)))
    batch.submit(prepared, [NamedRequest(prepared=prepared, name=name) for name in "abcd"])
    await workers.settled()
    batch.halt()
    assert await workers.end("a") == ["b"] and not batch.is_idle
    assert await workers.end("b", *LOST) == [] and batch.is_idle and finished == ["a"] and not workers.cancelled


async def test_a_callback_that_raises_fails_its_own_batch_alone(workers, prepared):
    def refuse(tokens):
        raise JobError(f"{tokens} is too many.")

    pool = pool_on(workers)
    batch = pool.open_batch(Callbacks(print, tokens_used=refuse))
    batch.submit(prepared, [NamedRequest(prepared=prepared, name="a")])
    (other,) = submit(pool, prepared, "other")
    await workers.settled()
    workers.emit([TokensUsed(workers.running["a"].ticket, 7)])
    with pytest.raises(JobError, match="7 is too many"):
        await batch.wait(0)
    await workers.end("other")
    assert workers.cancelled == ["a"] and other.result() == "other"


async def test_when_the_cluster_fails_or_the_pool_closes_no_caller_waits(workers, prepared):
    pool = pool_on(workers, slots=1)
    results = submit(pool, prepared, "running", "queued")
    await workers.settled()
    workers.emit([ClusterFailed(MachineError("The head is gone."))])
    results += submit(pool, prepared, "later")
    assert [str(result.exception()) for result in results] == ["The head is gone."] * 3
    async with pool_on(FakeWorkers()) as pool:
        (unfinished,) = submit(pool, prepared, "a")
    assert "closed" in str(unfinished.exception())


async def test_a_finished_request_leaves_nothing_in_the_pool_and_a_notice_is_shown_once(workers, prepared):
    notices = []
    pool = pool_on(workers, notify=notices.append)
    for name in "abc":
        submit(pool, prepared, name)
        await workers.settled()
        workers.emit([Notice("The model is down.")])
        await workers.end(name)
    assert notices == ["The model is down."] and not (pool._batches or pool._queue.taken or pool.n_running)


async def test_a_stream_of_single_requests_and_a_batch_take_turns(workers, prepared):
    pool, order = pool_on(workers, slots=1), []
    with pool.open_batch(Callbacks(lambda *_: None)) as batch:
        batch.submit(prepared, (NamedRequest(prepared=prepared, name="batch") for _ in itertools.count()))
        submit(pool, prepared, "single")
        for _ in range(100):
            order += await workers.settled()
            submit(pool, prepared, *["single"] * (order[-1] == "single"))  # So one of them is always waiting.
            await workers.end(order[-1])
    assert 30 <= order.count("batch") <= 70


async def test_a_batch_whose_requests_cannot_be_drawn_fails_alone(workers, prepared):
    pool = pool_on(workers)
    batch = pool.open_batch(Callbacks(print))
    batch.submit(prepared, (NamedRequest(prepared=prepared, name=str(1 / number)) for number in (1, 0)))
    submit(pool, prepared, "other")
    assert "other" in await workers.settled() and not pool.error
    with pytest.raises(ZeroDivisionError):
        await batch.wait(0)


async def test_a_cancelled_task_reports_only_its_tokens_and_can_be_submitted_again(workers, prepared, tmp_path):
    other, results, states, tokens = prepared_task(write_task(tmp_path / "other")), [], [], []
    batch = pool_on(workers, 3).open_batch(
        Callbacks(lambda _, name: results.append(name), states.append, tokens.append)
    )
    batch.submit(other, [NamedRequest(prepared=other, name="other")])
    batch.submit(prepared, [NamedRequest(prepared=prepared, name=name) for name in ("done", "lost", "queued")])
    assert sorted(await workers.settled()) == ["done", "lost", "other"]
    batch.cancel(prepared.task.key)
    batch.submit(prepared, [NamedRequest(prepared=prepared, name="again")])
    await workers.settled()
    assert sorted(workers.cancelled) == ["done", "lost"]
    ticket = workers.running["done"].ticket
    workers.emit([StateSaved(ticket, state_after()), TokensUsed(ticket, 7)])
    await workers.end("done")
    assert await workers.end("lost", *LOST) == ["other", "again"]
    await workers.end("other")
    assert not batch.is_idle
    await workers.end("again")
    assert (results, states, tokens) == (["other", "again"], [], [7]) and batch.is_idle
