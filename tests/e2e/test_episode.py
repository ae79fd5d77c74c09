"""A whole episode through the Python API, and that nothing is left of it."""

import os
import subprocess
import sys

import pytest
from support import (
    MODES,
    leftovers,
    passes_if,
    wait_for,
    write_files,
    write_task,
)


@pytest.mark.portable
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.contract
def test_an_episode_from_reset_to_reward(play, tmp_path, mode):
    task = write_task(tmp_path / "greet", passes_if("grep -q hello /out"), toml="[agent]\ntimeout_sec = 77")
    player = play(task, text_exec_mode=mode)
    assert player.state.observation.prompt == "Do the task.\n"
    assert player.info == {"task_index": 0, "task_name": "greet", "difficulty": "n/a", "recommended_timeout_sec": 77}
    assert player("echo hello | tee /out") == "hello"
    assert (player.result.terminated, player.result.truncated, player.result.rewards.total) == (False, False, 0)
    result = player.step("SUBMIT")
    assert (result.terminated, result.truncated, result.rewards.total) == (True, False, 1)
    assert result.next_state.metadata.info["reward"] == 1
    assert result.next_state.hidden.trajectory == ("echo hello | tee /out", "SUBMIT")
    player.env.close()
    assert leftovers(os.getpid()) == []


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
