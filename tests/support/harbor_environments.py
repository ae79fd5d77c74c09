"""Checks that hold on any of Harbor's environments."""

import os
import signal

import pytest
from harbor.models.task.task import Task
from harbor.verifier.verifier import Verifier

from llenvs_ray import HarborAdapter, LlenvsError
from support.jobs import IMPORTABLE, JobRun, scripted
from support.player import Player
from support.tasks import BASE, passes_if, write_task
from support.waiting import wait_for

KIND = {"environment_type": "harbor:podman"}
WEB = f"image: {BASE}, command: python3 -m http.server 80, stop_grace_period: 0s, volumes: ['data:/data']"
SIDECAR = {"environment/docker-compose.yaml": f"services:\n  web: {{{WEB}}}\nvolumes:\n  data: {{}}\n"}


def open_task(folder, test=None, environment="", dockerfile="", files=None):
    """Writes a task that has a network, because Harbor would download a sidecar image to block it."""
    files = {"task.toml": f"[environment]\n{environment}\n", **(files or {})}
    return write_task(
        folder, test or passes_if("[ -f /a ]"), dockerfile=f"STOPSIGNAL SIGKILL\n{dockerfile}", files=files
    )


def check_shell_and_grading(play, folder, env_factory):
    dockerfile, test = "RUN useradd -m ann\nUSER ann\nWORKDIR /home/ann", passes_if("[ $(wc -c <big) = 200001 ]")
    task = open_task(folder / "t", test, "env = {GIVEN = 'a b'}", dockerfile)
    params = {"text_exec_mode": "tmux_session", "command_soft_timeout": 8, "max_observation_chars": 200}
    run = play(task, env_factory=env_factory, **params)
    assert (run('A=kept; echo "$(id -un) $PWD $GIVEN"; (exit 3)'), run.exit_code) == ("ann /home/ann a b", 3)
    assert run(f"echo {'x' * 200_000} >big; seq 200000").endswith("199999\n200000")
    assert "timed out" in run("cat")
    assert run("echo $A") == "kept"
    assert run.step("SUBMIT").rewards.total == 1


def check_both_factories(folder, env_factory):
    graded = []

    def verify_factory(task, environment):
        graded.append(environment.trial_paths.reward_text_path)
        return Verifier(task=task, trial_paths=environment.trial_paths, environment=environment)

    tasks = (Task(open_task(folder / "z")), Task(write_task(folder / "offline", dockerfile="")))
    factories = {"env_factory": env_factory, "verify_factory": verify_factory}
    with HarborAdapter().get_environment("mine", tasks=tasks, max_steps=50, **factories) as env:
        run = Player(env)
        run("touch /a")
        assert run.step("SUBMIT").rewards.total == 1 and [path.read_text() for path in graded] == ["1\n"]
        with pytest.raises(LlenvsError, match="offline needs the network mode no-network"):
            env.reset(options={"task_index": 1})


def check_replaying_job(folder, params, sidecar=None, condition="true"):
    tasks = [
        open_task(folder / "t", passes_if(f"[ -f '/a b' ] && {condition}"), "env = {GIVEN = 'a b'}", files=sidecar)
    ]
    tasks.append(open_task(folder / "heavy", environment="gpus = 1"))
    branch = {"states": [1], "rollouts_per_state": 1, "policy": scripted(), "count_unfaithful": True}
    job = JobRun(folder, tasks, scripted('touch "/$GIVEN"'), params, branch=branch)
    assert "cannot work here" in job.run("branch.restore=snapshot_fs", expect=2, env=IMPORTABLE)
    text = job.run(expect=1, env=IMPORTABLE)
    assert "every state is restored by replay" in text and "GPU" in text
    found = {(row["task_name"], row["reward"], row["restore_method"], row["error"]) for row in job.table("rollouts")}
    assert found == {("t", 1, None, None), ("t", 1, "replay", None), ("heavy", None, None, "task_invalid")}
    assert job.leftovers() == []


def interrupt_a_job(folder, params):
    job = JobRun(folder, open_task(folder / "t"), scripted("sleep 100"), params)
    process = job.start(env=IMPORTABLE)
    wait_for(lambda: job.table("states"), 240)
    os.killpg(process.pid, signal.SIGINT)
    job.finish(expect=130)
    assert job.leftovers() == []
