"""The oracle policy turns a task's solution into actions."""

import pytest
from support.oracle import oracle_actions
from support.tasks import write_task

from llenvs_ray.core.errors import TaskError


async def test_the_oracle_splits_only_where_shell_state_lasts(tmp_path):
    script = "\ufeff#!/bin/bash\r\ncd /tmp\r\n\r\ntouch a\r\n"
    task = write_task(tmp_path, files={"solution/solve.sh": script})
    assert await oracle_actions(task, "tmux_session") == ["cd /tmp", "touch a"]
    assert await oracle_actions(task, "independent_exec") == ["#!/bin/bash\ncd /tmp\n\ntouch a\n"]
    assert await oracle_actions(task, "tmux_session", noise=1) == [": skipped"] * 2


async def test_the_oracle_names_a_missing_solution(tmp_path):
    with pytest.raises(TaskError, match=r"solution/solve\.sh"):
        await oracle_actions(write_task(tmp_path), "tmux_session")
