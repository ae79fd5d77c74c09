"""A whole episode through the Python API gives its reward and leaves nothing behind."""

import os

import pytest
from support.host import leftovers
from support.player import MODES
from support.tasks import passes_if, write_task


@pytest.mark.portable
@pytest.mark.parametrize("mode", MODES)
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
