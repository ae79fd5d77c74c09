"""The Python API on real containers: episodes, and all that a task can ask of its container."""

import os

import pytest
from support.host import containers, remove_from_outside
from support.oracle import oracle_actions
from support.player import MODES
from support.tasks import passes_if, write_task

from llenvs_ray import Action, HarborAdapter, LlenvsError

pytestmark = pytest.mark.usefixtures("one_session")


@pytest.mark.parametrize(("verify", "reward"), [(True, 1), (False, 0)])
def test_an_episode_is_truncated_at_max_steps(play, verify, reward):
    player = play(max_steps=2, verify_on_truncation=verify)
    assert not player.step("true").truncated
    result = player.step("true")
    assert (result.terminated, result.truncated, result.rewards.total) == (False, True, reward)


def test_misuse_gets_a_clear_error_and_the_container_stays_usable(play):
    player = play()
    first = player.state
    player("touch /kept")
    with pytest.raises(LlenvsError, match="newest state"):
        player.env.step(first, Action(text="true"))
    with pytest.raises(LlenvsError, match="from 0 to 0"):
        player.env.reset(options={"task_index": 1})
    with pytest.raises(LlenvsError, match="looks like"):
        player.env.step(player.state, "ls")
    assert player("ls /kept") == "/kept"
    player("SUBMIT")
    with pytest.raises(LlenvsError, match="reset"):
        player("true")
    with pytest.raises(LlenvsError, match=r"did you mean `params\.max_steps`"):
        HarborAdapter().get_environment(max_step=3)


def test_a_user_that_the_image_lacks_is_named(play, tmp_path):
    with pytest.raises(LlenvsError, match="no user nosuch"):
        play(write_task(tmp_path / "t", toml='[agent]\nuser = "nosuch"'))


def test_a_prebuilt_image_gets_the_environment_folder(play, tmp_path):
    task = write_task(tmp_path / "t", environment='workdir = "/app"', files={"environment/data.txt": "given"})
    assert play(task)("cat data.txt") == "given"


SERVICE = """
RUN printf '#!/bin/sh\\n(sleep 1; exec python3 -m http.server 8000) &\\nexec "$@"\\n' >/init && chmod +x /init
ENTRYPOINT ["/init"]
"""


@pytest.mark.parametrize(
    ("dockerfile", "environment"),
    [
        (SERVICE, 'healthcheck = {command = "curl -s 127.0.0.1:8000"}'),
        (SERVICE + 'HEALTHCHECK CMD ["curl", "-s", "127.0.0.1:8000"]', ""),
    ],
    ids=["in task.toml", "in the image"],
)
def test_the_entrypoint_runs_and_the_first_step_waits_for_health(play, tmp_path, dockerfile, environment):
    player = play(write_task(tmp_path / "t", dockerfile=dockerfile, environment=environment))
    assert player("curl -s -o /dev/null -w '%{http_code}' 127.0.0.1:8000") == "200"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"environment": 'healthcheck = {command = "false", interval_sec = 0.1}'}, "never passed its healthcheck"),
        ({"dockerfile": 'ENTRYPOINT ["false"]'}, "first process exited"),
    ],
)
def test_a_container_that_does_not_come_up_is_named_and_removed(play, tmp_path, settings, cause):
    with pytest.raises(LlenvsError, match=cause):
        play(write_task(tmp_path / "t", **settings))
    assert containers(os.getpid(), "--all") == []


@pytest.mark.root
def test_a_task_with_no_environment_table_has_a_network(play, tmp_path):
    task = write_task(tmp_path / "t", dockerfile="", files={"task.toml": ""})
    assert play(task)("grep -cP '^\\w+\\t00000000' /proc/net/route") == "1"


def test_a_container_removed_from_outside_is_an_error_and_no_reward(play):
    player = play()
    remove_from_outside(*containers(os.getpid()))
    with pytest.raises(LlenvsError, match="from outside"):
        player("SUBMIT")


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
