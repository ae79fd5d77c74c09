"""Harbor's Podman environment passes the checks that `make test` runs on the engine's own Harbor environment."""

from functools import partial

import pytest
from harbor.environments.factory import EnvironmentFactory
from harbor.models.environment_type import EnvironmentType
from support.harbor_environments import (
    KIND,
    SIDECAR,
    check_both_factories,
    check_replaying_job,
    check_shell_and_grading,
    interrupt_a_job,
)
from support.own_agents import harbor_environment

pytestmark = [pytest.mark.root, pytest.mark.usefixtures("podman_compose")]  # Compose makes a bridge network.

FACTORY = partial(
    harbor_environment, create=partial(EnvironmentFactory.create_environment, type=EnvironmentType.PODMAN)
)


def test_the_shell_and_the_grading_are_as_on_the_engines_runtimes(play, tmp_path):
    check_shell_and_grading(play, tmp_path, FACTORY)


def test_preloaded_tasks_run_with_an_environment_factory_and_a_verifier_factory(tmp_path):
    check_both_factories(tmp_path, FACTORY)


@pytest.mark.own_ray
def test_a_job_restores_by_replay_and_refuses_a_gpu_by_name(tmp_path):
    check_replaying_job(tmp_path, KIND, SIDECAR, "curl -s --retry 9 --retry-connrefused web")


@pytest.mark.own_ray
def test_ctrl_c_stops_the_environments(tmp_path):
    """The fixture `podman_compose` checks that no container is left."""
    interrupt_a_job(tmp_path, KIND)
