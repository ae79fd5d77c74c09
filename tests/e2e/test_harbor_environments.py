"""Tasks run in Harbor's own environments.

Harbor's Podman environment starts podman-compose for every command, which is slow. So the longer checks run here on
the engine's own Harbor environment, and `heavy/test_podman_compose.py` repeats them on podman-compose.
"""

import pytest
from support.harbor_environments import (
    KIND,
    SIDECAR,
    check_both_factories,
    check_replaying_job,
    check_shell_and_grading,
    interrupt_a_job,
    open_task,
)
from support.own_agents import harbor_environment

from llenvs_ray import LlenvsError

pytestmark = pytest.mark.root  # Compose makes a bridge network.


def test_the_shell_and_the_grading_are_as_on_the_engines_runtimes(play, tmp_path):
    check_shell_and_grading(play, tmp_path, harbor_environment)


def test_preloaded_tasks_run_with_an_environment_factory_and_a_verifier_factory(tmp_path):
    check_both_factories(tmp_path, harbor_environment)


def test_a_job_restores_by_replay_and_refuses_a_gpu_by_name(tmp_path):
    check_replaying_job(tmp_path, {"env_factory": "support.own_agents:harbor_environment"})


@pytest.mark.usefixtures("podman_compose")
def test_a_policy_that_finds_its_sidecar_and_deletes_bash_scores_zero(play, tmp_path):
    result = play(open_task(tmp_path / "t", files=SIDECAR), **KIND).step("getent hosts web && rm /usr/bin/bash")
    assert (result.info["stop_reason"], result.rewards.total) == ("container_destroyed", 0)


@pytest.mark.own_ray
def test_ctrl_c_stops_the_environments(tmp_path, monkeypatch):
    monkeypatch.setenv("STOP_LOG", str(log := tmp_path / "stops"))
    interrupt_a_job(tmp_path, {"env_factory": "support.own_agents:environment_that_logs_its_stop"})
    assert log.read_text() == "stopped\n"


@pytest.mark.parametrize(("kind", "cause"), [("dokcer", "did you mean docker"), ("harbor:nosuch", "unknown")])
def test_an_unknown_type_is_named(make_env, kind, cause):
    with pytest.raises(LlenvsError, match=cause):
        make_env(environment_type=kind)
