"""The oracle: how it splits a solution, and that the solution runs."""

import pytest
from support import MODES, passes_if, write_task

from llenvs_ray.core.errors import TaskError
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.policy_config import OracleConfig
from llenvs_ray.core.records import Turn
from llenvs_ray.env.policy import PolicyInput
from llenvs_ray.policies.oracle import OraclePolicy
from llenvs_ray.sandbox.syntax import split_commands
from llenvs_ray.tasks.task import load_task


async def oracle_actions(folder, mode, noise=0, seed=0):
    policy, task, turns = OraclePolicy(OracleConfig(type="oracle", noise=noise)), load_task(folder), []
    while not turns or turns[-1].action != "SUBMIT":
        decision = await policy.act(PolicyInput(task, EnvParams(text_exec_mode=mode), turns, 0, seed + len(turns)))
        turns.append(Turn(decision.action, "", 0))
    return [turn.action for turn in turns[:-1]]


def test_a_script_splits_where_bash_would_prompt_again():
    commands = [
        "cat >f <<-'END' && echo ok\n\t# kept\n\n\tit's\n\tEND",
        "for x in a b; do\n  echo $x\ndone",
        "echo a \\\n  b",
        "true &&\nfalse",
        'echo "two\nlines" # it\'s',
        "f() {\n  :\n}",
    ]
    assert list(split_commands("#!/bin/bash\n" + "\n\n# note\n".join(commands) + "\n")) == commands


async def test_the_oracle_splits_only_where_shell_state_lasts(tmp_path):
    script = "\ufeff#!/bin/bash\r\ncd /tmp\r\n\r\ntouch a\r\n"
    task = write_task(tmp_path, files={"solution/solve.sh": script})
    assert await oracle_actions(task, "tmux_session") == ["cd /tmp", "touch a"]
    assert await oracle_actions(task, "independent_exec") == ["#!/bin/bash\ncd /tmp\n\ntouch a\n"]
    assert await oracle_actions(task, "tmux_session", noise=1) == [": skipped"] * 2


async def test_the_oracle_names_a_missing_solution(tmp_path):
    with pytest.raises(TaskError, match=r"solution/solve\.sh"):
        await oracle_actions(write_task(tmp_path), "tmux_session")


@pytest.mark.parametrize("mode", MODES)
async def test_a_solution_with_files_of_its_own_runs_and_stays_in_no_state(play, tmp_path, mode):
    task = write_task(
        tmp_path / "t",
        passes_if("[ \"$(cat /out)\" = '42 it'\\''s' ]"),
        solution='echo $(cat /solution/data/answer) "$WORD" >/out',
        toml='[solution]\nenv = {WORD = "it\'s"}',
        files={"solution/data/answer": "42"},
    )
    player = play(task, text_exec_mode=mode)
    (action,) = await oracle_actions(task, mode)
    player(action)
    assert "No such file" in player("ls /solution")
    assert player.step("SUBMIT").rewards.total == 1
