"""`runtime_probing` and `validate_replay_consistency`."""

import os
import subprocess

import pytest
from support.host import first_processes
from support.player import Player
from support.tasks import write_task

from llenvs_ray import HarborAdapter, LlenvsError, State, TrajectoryRunner, harbor_restore, validate_replay_consistency

pytestmark = pytest.mark.usefixtures("one_session")
LISTEN = "python3 -m http.server 8080 &>/dev/null & until (: </dev/tcp/127.0.0.1/8080) 2>/dev/null; do sleep .05; done"


def risks(state):
    hidden = state.hidden
    assert hidden.fs_restore_risk_now == bool(hidden.fs_restore_risk_reasons)
    return hidden.fs_restore_risk_reasons, hidden.fs_restore_risk_ever


def test_risks_are_against_the_reset_and_ever_is_sticky(play, tmp_path):
    dockerfile = 'RUN rm /usr/bin/ps\nENTRYPOINT ["sh", "-c", "tail -f /dev/null & sleep .1; exec \\"$@\\"", "sh"]'
    ready = "[environment.healthcheck]\ncommand = '! pgrep -x sleep && pgrep tail'\ninterval_sec = 0.1\nretries = 50"
    task = write_task(tmp_path / "t", dockerfile=dockerfile, environment=ready)
    run = play(task, runtime_probing=True, text_exec_mode="tmux_session")
    assert risks(run.state) == ((), False)
    for command, expected in [
        ("mkdir -p /staging/upload /staging/download", ((), False)),
        (LISTEN, (("extra_processes:python3", "new_listening_ports:8080"), True)),
        ("kill %1; wait", ((), True)),
        (
            "touch /staging/x /dev/shm/y; exec 4</",
            (("tmpfs_files:/dev/shm/y", "open_descriptors:4", "staging_content:x"), True),
        ),
        ("rm /staging/x /dev/shm/y; exec 4<&-; (tail -f /dev/null &); sleep .1", (("extra_processes:tail",), True)),
        ("SUBMIT", (("extra_processes:tail",), True)),
    ]:
        run(command)
        assert risks(run.state) == expected, command


@pytest.mark.root
def test_a_new_mount_is_a_risk(play):
    """The mount is made from outside, because a task's own root may not."""
    run = play(runtime_probing=True)
    run("touch /here")
    for pid in map(str, first_processes(os.getpid()).values()):
        if os.path.exists(f"/proc/{pid}/root/here"):
            subprocess.run(["nsenter", "-t", pid, "-m", "-p", "mount", "-t", "tmpfs", "none", "/mnt"], check=True)
    run("true")
    assert risks(run.state) == (("mounts_changed:/mnt",), True)


def test_without_probing_no_state_has_a_risk(play):
    run = play()
    run("sleep 99 &")
    assert risks(run.state) == ((), False)


def test_a_probed_state_is_replayed_with_a_check_and_its_rollouts_are_probed(make_env):
    env = make_env(runtime_probing=True)
    run = Player(env)
    run("seq 3 >/f")
    steady = State.from_json(run.state.to_json())
    run("date +%N >/f")
    with pytest.warns(match="not faithful: the replay gave other files"):
        assert harbor_restore(env, run.state).metadata.info["restore_faithful"] is False
    with TrajectoryRunner(env, {"type": "scripted", "commands": ["sleep 99 & sleep .1"]}) as runner:
        (result,) = runner.run_batch_from_states([steady])
    assert (result.restore_method, result.restore_faithful) == ("replay", True)
    assert [risks(step.next_state) for step in result.transitions] == [(("extra_processes:sleep",), True)] * 2


def test_replays_are_compared_with_each_other_and_with_reference_outputs(tmp_path):
    task = write_task(tmp_path / "t", "exit 1")

    def validate(trajectory, **arguments):
        settings = {"dataset_path": task, "max_steps": 1, "trajectory_timeout": 0.01}
        arguments = {"probe_commands": ("cat /f", "pwd"), "num_trials": 2} | arguments
        return validate_replay_consistency(
            lambda: HarborAdapter().get_environment(**settings), 0, trajectory, **arguments
        )

    assert validate(("sleep .1; echo a >/f", "echo b >>/f")) == {
        "consistent": True,
        "matches_reference": None,
        "probe_outputs": [{"cat /f": "a\nb", "pwd": "/"}] * 2,
        "divergence_details": [],
    }
    result = validate(["date +%N >/f"])
    assert not result["consistent"] and [text[:17] for text in result["divergence_details"]] == ["Trial 1: 'cat /f'"]
    assert validate(["echo a >/f"], reference_probes=["a\n", "/"], num_trials=1)["matches_reference"] is True
    result = validate(["echo a >/f"], reference_probes={"cat /f": "b", "pwd": "/"}, num_trials=1)
    assert (result["consistent"], result["matches_reference"]) == (True, False)
    for wrong, cause in [({"reference_probes": ["a"]}, "one output for each"), ({"num_trials": 0}, "num_trials")]:
        with pytest.raises(LlenvsError, match=cause):
            validate(["true"], **wrong)
    with pytest.raises(LlenvsError, match="trajectory"):
        validate("echo one string")
