"""What a cancellation or a failure does to the work beside it."""

import asyncio

import pytest

from llenvs_ray.core.concurrency import gather_or_cancel, uninterrupted


async def test_clearing_up_runs_to_its_end_before_a_cancellation_goes_on():
    begun, ended = asyncio.Event(), []

    async def clear_up():
        begun.set()
        await asyncio.sleep(0.01)
        ended.append(True)

    task = asyncio.create_task(uninterrupted(clear_up()))
    await begun.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and ended


async def test_the_first_failure_is_raised_once_the_rest_have_ended():
    async def fail():
        raise KeyError

    endless = asyncio.ensure_future(asyncio.Event().wait())
    with pytest.raises(KeyError):
        await gather_or_cancel([endless, fail()])
    assert endless.cancelled()
