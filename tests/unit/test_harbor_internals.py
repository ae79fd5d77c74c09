"""These tests fail when the installed Harbor changes something that `tasks/harbor_internals.py` relies on."""

import ast
import asyncio
import json
from pathlib import Path

import pytest
from harbor.agents.oracle import OracleAgent
from harbor.environments.base import ExecResult
from harbor.models.task.config import EnvironmentConfig, TaskConfig
from harbor.models.task.task import Task
from harbor.models.trial.config import ResourceMode
from harbor.models.trial.paths import TrialPaths
from harbor.verifier.verifier import Verifier

from llenvs_ray.env.harbor.environment import SandboxEnvironment
from llenvs_ray.imports import turns
from llenvs_ray.policies.terminus import policy
from llenvs_ray.tasks import harbor_internals as internals


class RecordingAccess:
    def __init__(self):
        self.commands, self.uploads = [], []

    async def run(self, command, *, user, cwd, env, timeout):
        self.commands.append((command, user))
        return ExecResult(stdout="./a.log\n", return_code=0)

    async def upload(self, source, target):
        self.uploads.append({path.name: path.read_text() for path in source.glob("*.sh")})

    async def download_file(self, source, target):
        raise PermissionError(source)

    async def download_dir(self, source, target):
        (target / "reward.txt").write_text("1")


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def plain_task(folder):
    files = {"task.toml": "", "instruction.md": "Do it.", "environment/Dockerfile": "", "tests/test.sh": "true"}
    return Task(write_files(folder, files))


def environment_in(folder, config=None, **settings):
    (paths := TrialPaths(folder / "trial")).mkdir()
    environment = SandboxEnvironment(folder, "name", "session", paths, config or EnvironmentConfig(), **settings)
    environment.access = RecordingAccess()
    return environment


def test_a_relocated_task_keeps_nothing_of_its_old_folder(tmp_path):
    original, loaded = plain_task(tmp_path / "old" / "task"), plain_task(tmp_path / "new" / "task")
    relocated = internals.relocated_task(original, tmp_path / "new" / "task")
    assert vars(relocated).keys() == vars(loaded).keys()
    assert relocated.task_dir == relocated.paths.task_dir == loaded.task_dir != original.task_dir
    assert not [name for name, value in vars(relocated).items() if "/old/" in str(getattr(value, "__dict__", value))]


def test_a_task_can_be_only_an_environment(tmp_path):
    task = internals.environment_only_task("name", TaskConfig(), tmp_path / "context", None)
    assert vars(task).keys() <= vars(plain_task(tmp_path / "whole")).keys()
    assert (task.paths.environment_dir, task.paths.task_dir, task.has_steps) == (tmp_path / "context", tmp_path, False)


def test_an_environment_reports_the_settings_of_harbor_run(tmp_path):
    config = EnvironmentConfig(cpus=2, memory_mb=512)
    plain = environment_in(tmp_path, config)
    assert plain.resource_limits == {"cpus": 2, "memory_mb": 512}
    assert plain.uploads_environment_dir and not plain.wants_host_mounts
    changed = environment_in(
        tmp_path,
        config,
        override_memory_mb=256,
        cpu_enforcement_policy=ResourceMode.IGNORE,
        enable_environment_dir_upload=False,
        mounts=[{"type": "bind", "source": str(tmp_path), "target": "/data"}],
    )
    assert changed.resource_limits == {"cpus": None, "memory_mb": 256}
    assert changed.wants_host_mounts and not changed.uploads_environment_dir


def test_a_command_gets_the_variables_of_the_task_the_call_and_the_scope(tmp_path):
    environment = environment_in(tmp_path, EnvironmentConfig(env={"A": "task", "B": "task"}))
    with environment.scoped_exec_env({"C": "scope"}):
        assert environment.exec_variables({"B": "call", "C": "call"}) == {"A": "task", "B": "call", "C": "scope"}


def test_the_verifier_prepares_with_the_two_known_commands(tmp_path):
    environment = environment_in(tmp_path)
    asyncio.run(Verifier(plain_task(tmp_path / "task"), environment.trial_paths, environment).verify())
    removal, (chmod, chmod_user), (tests, tests_user) = environment.access.commands
    assert removal == (internals.REMOVE_REWARDS_COMMAND, "root")
    assert (internals.MAKE_EXECUTABLE_COMMAND.fullmatch(chmod)["script"], chmod_user) == ("/tests/test.sh", "root")
    assert "/logs/verifier/test-stdout.txt" in tests and tests_user is None


@pytest.mark.parametrize("method", ["download_dir_filtered", "download_dir_with_exclusions"])
def test_the_archive_of_a_filtered_download_is_recognised(tmp_path, method):
    download = getattr(environment_in(tmp_path), method)
    with pytest.raises(PermissionError) as refused:
        asyncio.run(download(source_dir="/logs", target_dir=tmp_path / "logs", exclude=["*.tmp"]))
    assert internals.is_transfer_archive(str(refused.value)) and not internals.is_transfer_archive("/tmp/a.tar.gz")


def test_the_oracle_can_start_at_a_later_step(tmp_path):
    files = {"task.toml": '[[steps]]\nname = "a"\n[[steps]]\nname = "b"\n', "environment/Dockerfile": ""}
    for step in "ab":
        files |= {f"steps/{step}/{name}": step for name in ("instruction.md", "tests/test.sh", "solution/solve.sh")}
    environment = environment_in(tmp_path)
    environment.access.download_file = lambda source, target: asyncio.sleep(0)
    paths = environment.trial_paths
    oracle = OracleAgent(paths.agent_dir, write_files(tmp_path / "task", files), paths)
    internals.set_oracle_step(oracle, 1)
    asyncio.run(oracle.run("b", environment, None))
    assert environment.access.uploads == [{"solve.sh": "b"}]


def test_the_terminus_parsers_and_templates_load():
    reply = {"analysis": "a", "plan": "p", "commands": [{"keystrokes": "ls\n", "duration": 1}]}
    typed = '<commands><keystrokes duration="1">ls\n</keystrokes></commands>'
    replies = {"json": json.dumps(reply), "xml": f"<response><analysis>a</analysis><plan>p</plan>{typed}</response>"}
    for reply_format, text in replies.items():
        (command,) = internals.terminus_parser(reply_format).parse_response(text).commands
        assert command.keystrokes == "ls\n"
        assert "TASK" in internals.terminus_template(reply_format).format(instruction="TASK", terminal_state="")


def test_every_terminus_prompt_that_the_engine_quotes_exists():
    sources = [*Path(policy.__file__).parent.glob("*.py"), Path(turns.__file__)]
    nodes = [node for file in sources for node in ast.walk(ast.parse(file.read_text()))]
    calls = [node.args for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "terminus_prompt"]
    quoted = [(first.value, rest) for first, *rest in calls if isinstance(first, ast.Constant)]
    assert len(quoted) > 10
    quoted += [(phrase, ["screen"]) for phrase in policy._CONFIRMATION_PHRASES.values()]
    for phrase, values in quoted:
        assert phrase in internals.terminus_prompt(phrase, *values)
