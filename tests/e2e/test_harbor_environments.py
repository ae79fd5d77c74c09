"""Harbor's own environments, tried on its Podman one with podman-compose.

Each of its execs starts podman-compose anew. So three tests run on the engine's own Harbor environment, whose execs are
quick, and only `make test-all` repeats them on podman-compose.
"""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from harbor.environments.factory import EnvironmentFactory
from harbor.models.environment_type import EnvironmentType
from harbor.models.task.task import Task
from harbor.verifier.verifier import Verifier
from own_agents import harbor_environment
from support import BASE, JobRun, Player, passes_if, podman, scripted, wait_for, write_files, write_task

from e2e.test_agents import IMPORTABLE
from llenvs_ray import HarborAdapter, LlenvsError
from llenvs_ray.runtimes.programs import ulimits

pytestmark = pytest.mark.root  # Compose makes a bridge network.
KIND = {"environment_type": "harbor:podman"}
WEB = f"image: {BASE}, command: python3 -m http.server 80, stop_grace_period: 0s, volumes: ['data:/data']"
SIDECAR = {"environment/docker-compose.yaml": f"services:\n  web: {{{WEB}}}\nvolumes:\n  data: {{}}\n"}


@pytest.fixture
def podman_compose(tmp_path, monkeypatch):
    """A job's actors inherit these variables only from a Ray of its own."""
    limits = [f"{name}={value}:{value}" for name, value in ulimits().items()]
    conf = f'[containers]\ndefault_ulimits = {limits}\n[engine]\nruntime = "runc"\n'
    monkeypatch.setenv("CONTAINERS_CONF", str(write_files(tmp_path, {"c.conf": conf}) / "c.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    before = composed()
    yield
    assert composed() == before
    assert podman("images", "--quiet", BASE)


def composed():
    label = "--filter=label=com.docker.compose.project"
    listing = podman("images", "--format={{.Repository}}", "--filter=reference=*_main")
    images = {name for name in listing.split() if name.endswith("_main")}
    return podman("ps", "--all", "--quiet", label), podman("volume", "ls", "--quiet", label), images


def open_task(folder, test=None, environment="", dockerfile="", files=None):
    """With a network: for a task without one, Harbor downloads a sidecar."""
    files = {"task.toml": f"[environment]\n{environment}\n", **(files or {})}
    return write_task(
        folder, test or passes_if("[ -f /a ]"), dockerfile=f"STOPSIGNAL SIGKILL\n{dockerfile}", files=files
    )


@pytest.fixture(params=["ours", pytest.param("compose", marks=pytest.mark.heavy)])
def provider(request):
    if request.param == "compose":
        request.getfixturevalue("podman_compose")
    return request.param


@pytest.fixture
def env_factory(provider):
    compose = partial(EnvironmentFactory.create_environment, type=EnvironmentType.PODMAN)
    return partial(harbor_environment, create=compose) if provider == "compose" else harbor_environment


def test_the_same_shell_and_grading_as_on_our_runtime(play, tmp_path, env_factory):
    dockerfile, test = "RUN useradd -m ann\nUSER ann\nWORKDIR /home/ann", passes_if("[ $(wc -c <big) = 200001 ]")
    task = open_task(tmp_path / "t", test, "env = {GIVEN = 'a b'}", dockerfile)
    params = {"text_exec_mode": "tmux_session", "command_soft_timeout": 8, "max_observation_chars": 200}
    run = play(task, env_factory=env_factory, **params)
    assert (run('A=kept; echo "$(id -un) $PWD $GIVEN"; (exit 3)'), run.exit_code) == ("ann /home/ann a b", 3)
    assert run(f"echo {'x' * 200_000} >big; seq 200000").endswith("199999\n200000")
    assert "timed out" in run("cat")
    assert run("echo $A") == "kept"
    assert run.step("SUBMIT").rewards.total == 1


@pytest.mark.usefixtures("podman_compose")
def test_a_policy_that_finds_its_sidecar_and_deletes_bash_scores_zero(play, tmp_path):
    result = play(open_task(tmp_path / "t", files=SIDECAR), **KIND).step("getent hosts web && rm /usr/bin/bash")
    assert (result.info["stop_reason"], result.rewards.total) == ("container_destroyed", 0)


def test_preloaded_tasks_with_both_factories(tmp_path, env_factory):
    graded = []

    def verify_factory(task, environment):
        graded.append(environment.trial_paths.reward_text_path)
        return Verifier(task=task, trial_paths=environment.trial_paths, environment=environment)

    tasks = (Task(open_task(tmp_path / "z")), Task(write_task(tmp_path / "offline", dockerfile="")))
    factories = {"env_factory": env_factory, "verify_factory": verify_factory}
    with HarborAdapter().get_environment("mine", tasks=tasks, max_steps=50, **factories) as env:
        run = Player(env)
        run("touch /a")
        assert run.step("SUBMIT").rewards.total == 1 and [path.read_text() for path in graded] == ["1\n"]
        with pytest.raises(LlenvsError, match="offline needs the network mode no-network"):
            env.reset(options={"task_index": 1})


def test_a_job_restores_by_replay_and_refuses_a_gpu_by_name(tmp_path, provider):
    params, sidecar, test = {"env_factory": "own_agents:harbor_environment"}, {}, "[ -f '/a b' ]"
    if provider == "compose":
        params, sidecar, test = KIND, SIDECAR, f"{test} && curl -s --retry 9 --retry-connrefused web"
    tasks = [open_task(tmp_path / "t", passes_if(test), "env = {GIVEN = 'a b'}", files=sidecar)]
    tasks.append(open_task(tmp_path / "heavy", environment="gpus = 1"))
    branch = {"states": [1], "rollouts_per_state": 1, "policy": scripted(), "count_unfaithful": True}
    job = JobRun(tmp_path, tasks, scripted('touch "/$GIVEN"'), params, branch=branch)
    job.has_own_ray = provider == "compose"
    assert "cannot work here" in job.run("branch.restore=snapshot_fs", expect=2, env=IMPORTABLE)
    text = job.run(expect=1, env=IMPORTABLE)
    assert "every state is restored by replay" in text and "GPU" in text
    found = {(row["task_name"], row["reward"], row["restore_method"], row["error"]) for row in job.table("rollouts")}
    assert found == {("t", 1, None, None), ("t", 1, "replay", None), ("heavy", None, None, "task_invalid")}
    assert job.leftovers() == []


@pytest.mark.own_ray
@pytest.mark.usefixtures("podman_compose")
def test_ctrl_c_stops_the_environments(tmp_path):
    job = JobRun(tmp_path, open_task(tmp_path / "t"), scripted("sleep 100"), KIND)
    process = job.start()
    wait_for(lambda: job.table("states"), 240)
    os.killpg(process.pid, signal.SIGINT)
    job.finish(expect=130)
    assert job.leftovers() == []


@pytest.mark.parametrize(("kind", "cause"), [("dokcer", "did you mean docker"), ("harbor:nosuch", "unknown")])
def test_an_unknown_type_is_named(make_env, kind, cause):
    with pytest.raises(LlenvsError, match=cause):
        make_env(environment_type=kind)
