"""What a verifier can and cannot do through the Harbor environment that it is given."""

import asyncio
from types import SimpleNamespace

import pytest
from harbor.models.task.config import EnvironmentConfig, VerifierConfig
from harbor.models.trial.paths import TrialPaths

from llenvs_ray.env.harbor.environment import SandboxEnvironment
from llenvs_ray.env.harbor.verifier_access import VerifierAccess
from llenvs_ray.sandbox.shell import ExecContext
from llenvs_ray.tasks.harbor_internals import REMOVE_REWARDS_COMMAND
from llenvs_ray.tasks.task import bare_environment


class FakeView:
    """A container in which every command succeeds and every file holds `1`."""

    def __init__(self):
        self.commands, self.made_executable = [], []

    async def execute(self, argv, *, timeout, user, cwd, env):
        self.commands.append((argv[-1], user, timeout))
        return 0, ""

    async def read(self, path, count):
        return b"1"

    async def make_executable(self, path):
        self.made_executable.append(path)


@pytest.fixture
def view():
    return FakeView()


@pytest.fixture
def environment(view, tmp_path):
    def make_trial_paths():
        (tmp_path / "trial").mkdir()
        return TrialPaths(tmp_path / "trial")

    task = bare_environment("task", tmp_path, EnvironmentConfig(docker_image="image"))
    prepared = SimpleNamespace(task=task, exec_context=lambda user: ExecContext(user, "/", {}))
    access = VerifierAccess(prepared, view, VerifierConfig(user="tester", timeout_sec=10))
    return SandboxEnvironment.for_sandbox(
        SimpleNamespace(prepared=prepared, scratch=tmp_path), access, make_trial_paths
    )


def test_the_trial_folder_is_made_once_and_only_when_it_is_needed(environment, tmp_path):
    environment.default_user = "ann"
    assert not (tmp_path / "trial").exists()
    assert environment.trial_paths.trial_dir.is_dir() and environment.environment_name == "task"
    assert environment.default_user == "ann" and not hasattr(environment, "no_such_attribute")


def test_the_preparation_uses_neither_rm_nor_chmod_of_the_container(environment, view):
    for command in (REMOVE_REWARDS_COMMAND, "chmod +x /tests/test.sh", "true", REMOVE_REWARDS_COMMAND):
        asyncio.run(environment.exec(command, user="root"))
    assert view.made_executable == ["/tests/test.sh"]
    assert [command for command, *_ in view.commands] == ["true", REMOVE_REWARDS_COMMAND]


def test_commands_have_the_user_and_the_timeout_of_the_tasks_verifier(environment, view):
    for timeout in (None, 5, 60):
        asyncio.run(environment.exec("true", timeout_sec=timeout))
    assert view.commands == [("true", "tester", 10), ("true", "tester", 5), ("true", "tester", 10)]


def test_only_the_reward_comes_out_of_a_directory(environment, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    asyncio.run(environment.download_dir("/logs/verifier", logs))
    with pytest.raises(OSError, match="no directory"):
        asyncio.run(environment.download_dir_with_exclusions(source_dir="/logs/verifier", target_dir=logs, exclude=[]))
    assert [path.name for path in logs.iterdir()] == ["reward.json"]
