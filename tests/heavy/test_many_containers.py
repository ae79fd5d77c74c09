"""An ordinary user can have more containers at once than the kernel allows that user keys."""

from pathlib import Path

import pytest
from support.restore_lab import do

from llenvs_ray.env.episode import Episode


@pytest.mark.user
async def test_more_containers_run_than_the_user_has_keys(lab):
    episodes, most_keys = [await lab.start()], int(Path("/proc/sys/kernel/keys/maxkeys").read_text())
    if most_keys > 500:
        pytest.skip("this machine's quota of keys is too high to pass")
    episodes += [await Episode.start(lab.prepared) for _ in range(most_keys + 10)]
    assert {await do(episode, "echo up") for episode in episodes} == {"up"}
