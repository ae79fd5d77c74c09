"""What an actor makes of the work that it is sent, without Ray's processes."""

import asyncio
import os
from dataclasses import dataclass, replace

import pytest
from support.tasks import write_task

from llenvs_ray.actors.events import Work
from llenvs_ray.actors.transport import Packer, unpack
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.policy_config import PythonConfig
from llenvs_ray.core.records import Turn
from llenvs_ray.core.rollouts import RolloutSpec
from llenvs_ray.runtimes.base import Image
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.tasks.task import load_task


@dataclass(frozen=True)
class Runtime:
    node: str
    owner: str = ""

    def owned_by(self, owner):
        return replace(self, owner=owner)


@pytest.fixture
def work(tmp_path):
    prepared = PreparedTask(Runtime("driver"), load_task(write_task(tmp_path / "t")), Image("image"), EnvParams())
    return Work(
        spec=RolloutSpec("r", prepared.task.key, "p", 0),
        attempt=1,
        prepared=replace(prepared, verifiers={0: prepared}),
        policy=PythonConfig(type="python", import_path="own:Policy", kwargs={"seen": []}),
        store=None,
        start=None,
        prefix=(),
    )


def test_each_actor_gets_a_stage_on_its_own_node_and_in_its_own_name(work):
    packer = Packer()
    for node, owner in [("a", "first"), ("a", "second"), ("b", "first")]:
        (found,) = unpack(packer.pack([work], {"podman": Runtime(node)}), owner)
        assert found.prepared.runtime == found.prepared.verifiers[0].runtime == Runtime(node, owner)
        assert replace(found, prepared=work.prepared) == work


def test_a_stage_is_pickled_and_unpickled_once_and_a_policy_is_not_shared(work):
    pickled = []

    class Reward:
        def __reduce__(self):
            pickled.append(self)
            return object, ()

    work = replace(work, prepared=replace(work.prepared, params=EnvParams(extra_rewards=[Reward()])))
    packer, runtimes = Packer(), {"podman": Runtime("a")}
    (first,) = unpack(packer.pack([work], runtimes), "owner")
    first.policy.kwargs["seen"].append(1)
    (second,) = unpack(packer.pack([work], runtimes), "owner")
    assert len(pickled) == 1 and first.prepared is second.prepared and second.policy == work.policy


def test_a_long_prefix_and_a_local_function_arrive_whole(work):
    prefix = tuple(Turn("cat", os.urandom(50_000).hex(), 0) for _ in range(5))
    work = replace(work, prefix=prefix, restorer=lambda prepared: asyncio.sleep(0, prepared.image.id))
    pieces = Packer().pack([work, replace(work, attempt=2)], {"podman": Runtime("a")})
    first, second = unpack(pieces, "owner")
    assert max(map(len, pieces)) < 100 * 1024 and first.prefix == second.prefix == prefix and second.attempt == 2
    assert asyncio.run(first.restorer(first.prepared)) == "image"
