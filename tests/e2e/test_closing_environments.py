"""Nothing is left of an environment or its forks, whether they are closed, dropped or forgotten."""

import gc
import os
import subprocess
import sys

import pytest
from support.files import write_files
from support.host import containers, leftovers
from support.player import Player
from support.tasks import write_task
from support.waiting import wait_for

from llenvs_ray import (
    HarborAdapter,
)


@pytest.mark.parametrize("mode", ["independent_exec", pytest.param("tmux_session", marks=pytest.mark.portable)])
def test_forks_are_independent_and_outlive_their_parent(play, mode):
    run = play(text_exec_mode=mode, max_steps=4)
    stamp = run("date +%N | tee /log")
    copies = [Player(env, run.state) for env in run.env.fork(3)]
    assert {copy.env.state.metadata.info["restore_method"] for copy in copies} == {"snapshot_fs"}
    assert run("echo parent >>/log; xargs </log") == f"{stamp} parent"
    run.env.close()
    for number, copy in enumerate(copies):
        assert copy(f"echo {number} >>/log; xargs </log") == f"{stamp} {number}"
    (env,) = copies[1].env.fork()
    grandchild = Player(env, env.state)
    assert grandchild("xargs </log") == f"{stamp} 1"
    assert grandchild.step("true").truncated
    for copy in (*copies, grandchild):
        copy.env.close()
    assert leftovers(os.getpid()) == []


def test_a_dropped_environment_gives_its_container_back(tmp_path):
    env = HarborAdapter().get_environment(dataset_path=write_task(tmp_path / "t"))
    env.reset()
    env.fork(2)
    wait_for(lambda: len(containers(os.getpid())) == 1, 20)
    del env
    gc.collect()
    wait_for(lambda: not leftovers(os.getpid()), 20)


@pytest.mark.portable
def test_a_program_that_never_closes_its_environment_leaves_nothing_and_loads_no_ray(tmp_path):
    program = f"""
import sys
from llenvs_ray import HarborAdapter
env = HarborAdapter().get_environment(dataset_path={str(write_task(tmp_path / "t"))!r})
env.reset()
assert "ray" not in sys.modules and "litellm" not in sys.modules
"""
    process = subprocess.Popen([sys.executable, write_files(tmp_path, {"main.py": program}) / "main.py"])
    assert process.wait(60) == 0
    wait_for(lambda: not leftovers(process.pid), 30)
