"""What a worker makes of the requests that it is sent, and how little is sent twice."""

import asyncio
import gc
import os
import threading
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fakes import FakeRuntime, prepared_task, state_after
from support.tasks import write_task

from llenvs_ray.actors.events import Assignment, RequestFailed
from llenvs_ray.actors.transport import Packer, SharedPickles, Unpacker
from llenvs_ray.core.policy_config import OracleConfig, PythonConfig
from llenvs_ray.core.rollouts import RolloutSpec
from llenvs_ray.env.rollout import RolloutRequest, RolloutSettings
from llenvs_ray.policies.registry import PolicyCache


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    prepared = prepared_task(write_task(tmp_path_factory.mktemp("t")))
    return RolloutRequest(
        prepared=replace(prepared, verifiers={0: prepared}),
        spec=RolloutSpec("r", prepared.task.key, "p", 0),
        settings=RolloutSettings(policy=OracleConfig(type="oracle")),
    )


class Connection:
    def __init__(self, node="a", pickles=None, **capacity):
        self.packer = Packer(pickles or SharedPickles(), **capacity)
        self.unpacker = Unpacker({"podman": FakeRuntime(node)})

    def send(self, *requests):
        self.pieces, failures = self.packer.pack([Assignment(n, 1, each) for n, each in enumerate(requests)])
        self.sent_bytes = sum(map(len, self.pieces))
        return failures + [getattr(each, "request", each) for each in self.unpacker.unpack(self.pieces)]


def test_each_worker_gets_the_task_on_its_own_node_and_it_is_pickled_once(example):
    pickled, pickles = [], SharedPickles()

    class Reward:
        def __reduce__(self):
            pickled.append(self)
            return object, ()

    params = example.prepared.params.model_copy(update={"extra_rewards": [Reward()]})
    request = replace(example, prepared=replace(example.prepared, params=params))
    for node in "ab":
        connection = Connection(node, pickles)
        (first,), (second,) = connection.send(request), connection.send(request)
        assert first.prepared.runtime == first.prepared.verifiers[0].runtime == FakeRuntime(node)
        assert first.prepared is second.prepared and replace(first, prepared=request.prepared) == request
    assert len(pickled) == 1
    del request, params
    gc.collect()
    assert len(pickles._by_identity) == 1  # The example's settings.


def test_a_prefix_travels_once_and_then_by_id(example):
    state, connection = state_after(*(os.urandom(50_000).hex() for _ in range(5))), Connection()
    (first,) = connection.send(replace(example, start=state.parent))
    assert first.start.prefix == state.prefix[:4] and max(map(len, connection.pieces)) < 100 * 1024
    (deeper,) = connection.send(replace(example, start=state))
    assert deeper.start.prefix == state.prefix and 100_000 < connection.sent_bytes < 110_000
    connection.send(replace(example, start=state))
    assert connection.sent_bytes < 1000


def test_a_history_too_deep_for_recursion_arrives(example):
    (found,) = Connection().send(replace(example, start=state_after(*["."] * 3000)))
    assert len(found.start.prefix) == 3000


@given(st.lists(st.lists(st.text("ab", max_size=5), min_size=1, max_size=3), max_size=20))
def test_a_full_cache_stays_within_its_size_and_every_request_still_arrives_whole(example, batches):
    connection = Connection(capacity_bytes=30_000)
    for batch in batches:
        states = [state_after(*(letter * 5000 for letter in history)) for history in batch]
        found = connection.send(*(replace(example, start=state) for state in states))
        assert [each.start.prefix for each in found] == [state.prefix for state in states]
        assert connection.unpacker.cache.keys() == connection.packer._sizes.keys()
        assert sum(connection.packer._sizes.values()) <= 30_000


def test_a_local_function_arrives_and_what_cannot_be_pickled_fails_its_request_alone(example):
    class Unimportable:
        def __reduce__(self):
            return __import__, ("no_such_module",)

    def with_restore(function):
        return replace(example, settings=replace(example.settings, restore_fn=function))

    lock, unimportable = threading.Lock(), Unimportable()
    functions = lambda *_: lock, lambda *_: unimportable, lambda prepared, _: asyncio.sleep(0, prepared.image.id)
    unsent, unread, good = Connection().send(*map(with_restore, functions))
    assert isinstance(unsent, RequestFailed) and "pickled" in str(unsent.error) and "no_such" in str(unread.error)
    assert asyncio.run(good.settings.restore_fn(good.prepared, None)) == "image"


def test_each_rollout_of_a_users_class_gets_arguments_of_its_own():
    config, policies = PythonConfig(type="python", import_path="own:Policy", kwargs={"seen": []}), PolicyCache()
    policies.for_rollout(config)._config.kwargs["seen"].append(1)
    assert policies.for_rollout(config)._config.kwargs == {"seen": []}
