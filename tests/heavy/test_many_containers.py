"""An ordinary user can have more containers at once than the kernel allows that user keys, and still dump one."""

import fcntl
import mmap
import os
from itertools import chain
from pathlib import Path

import pytest
from support.restore_lab import SERVER, ask, do

from llenvs_ray.env.episode import Episode

STOCK_PIPE_PAGES = 16384


@pytest.fixture
def stock_pipe_allowance():
    """Takes up the pipe buffers that this kernel allows a user beyond what most kernels do."""
    surplus = int(Path("/proc/sys/fs/pipe-user-pages-soft").read_text()) - STOCK_PIPE_PAGES
    pipes = [os.pipe() for _ in range(surplus // 256)]
    for end, _ in pipes:
        fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, 256 * mmap.PAGESIZE)
    yield
    for end in chain(*pipes):
        os.close(end)


@pytest.mark.user
async def test_more_containers_run_than_the_user_has_keys_or_pipe_buffers_for(lab, stock_pipe_allowance):
    episodes, most_keys = [await lab.start()], int(Path("/proc/sys/kernel/keys/maxkeys").read_text())
    if most_keys > 500:
        pytest.skip("this machine's quota of keys is too high to pass")
    episodes += [await Episode.start(lab.prepared) for _ in range(most_keys + 10)]
    assert {await do(episode, "echo up") for episode in episodes} == {"up"}
    await do(episodes[0], SERVER)
    assert await ask(await lab.copy(episodes[0], "snapshot_exact")) == await ask(episodes[0])
