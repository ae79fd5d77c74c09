"""The calls in llenvs's Harbor examples, on datasets from a registry that is served on loopback.

Its example of pre-loaded tasks and factories is in `test_harbor_environments`.
"""

import json
import subprocess
import threading
from dataclasses import asdict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.files import write_files
from support.host import IS_ROOT
from support.jobs import JobRun, scripted
from support.tasks import passes_if, write_task

from llenvs_ray import Action, HarborAdapter, ToolCall, TrajectoryRunner, harbor_restore, harbor_snapshot_restore

pytestmark = pytest.mark.usefixtures("one_session")
NAME = "ciphers@2.0"
DECODE = "base64 -d secret.enc >secret.txt"


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    levels = {"decode": "easy", "harder": "medium", "hardest": "hard", "unrated": ""}
    for name, level in levels.items():
        write_task(
            folder / name,
            passes_if("grep -q plain secret.txt"),
            dockerfile="WORKDIR /app\nRUN echo plain | base64 >secret.enc",
            toml=f'[metadata]\ndifficulty = "{level}"\n[agent]\ntimeout_sec = 300',
        )
    for command in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m."]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    tasks = [{"name": name, "git_url": folder.as_uri(), "path": name} for name in levels]
    listing = [{"name": "ciphers", "version": "2.0", "description": "", "tasks": tasks}]
    write_files(folder, {"registry.json": json.dumps(listing)})
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr("harbor.tasks.client.TASK_CACHE_DIR", folder / ".cache")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"registry_url": f"http://127.0.0.1:{server.server_port}/registry.json"}, folder
        server.shutdown()


@pytest.fixture
def get_environment(registry):
    opened = []

    def get(*arguments, **params):
        opened.append(HarborAdapter().get_environment(*arguments, **registry[0], **params))
        return opened[-1]

    yield get
    for env in opened:
        env.close()


def test_the_text_mode_example_runs(get_environment):
    env = get_environment(NAME, max_steps=30)
    state, info = env.reset(options={"task_index": 0})
    assert state.observation.prompt == "Do the task.\n" and len(env) == 4 and not env.pure_step
    for command in ("ls -la", DECODE):
        state = env.step(state, Action(text=command)).next_state
    hidden = asdict(state.hidden)
    assert hidden == hidden | {
        "task_index": 0,
        "task_name": "decode",
        "instruction": "Do the task.\n",
        "episode_step": 2,
        "difficulty": "easy",
        "recommended_timeout_sec": 300,
        "last_action": DECODE,
        "trajectory": ("ls -la", DECODE),
        "snapshot_ref": None,
        "fs_restore_risk_now": False,
        "fs_restore_risk_reasons": (),
        "fs_restore_risk_ever": False,
    }
    assert info.items() <= state.metadata.info.items() and info["difficulty"] == "easy"
    result = env.step(state, Action(text="SUBMIT"))
    assert result.rewards.total == result.next_state.metadata.info["reward"] == 1


def test_the_tool_mode_example_runs(get_environment):
    env = get_environment(NAME, tool_mode=True, max_steps=30)
    state, _ = env.reset(options={"task_index": 0})
    tools = state.observation.available_tools
    assert [(t.name, list(t.parameters["properties"]), t.is_terminal) for t in tools] == [
        ("execute_command", ["command", "cwd", "timeout"], False),
        ("read_file", ["path"], False),
        ("write_file", ["path", "content"], False),
        ("submit", [], True),
    ]
    call = ToolCall(id="c1", name="execute_command", arguments={"command": DECODE})
    state = env.step(state, Action(tool_calls=(call,))).next_state
    assert env.step(state, Action(tool_calls=(ToolCall(id="c2", name="submit", arguments={}),))).rewards.total == 1


def test_tasks_are_filtered_by_difficulty(get_environment, registry, tmp_path):
    where, folder = registry
    adapter, levels = HarborAdapter(), {"decode": "easy", "harder": "medium", "hardest": "hard", "unrated": "n/a"}
    assert adapter.list_environments(**where) == [NAME]
    assert adapter.get_task_difficulties(NAME, **where) == adapter.get_task_difficulties(dataset_path=folder) == levels
    assert len(get_environment(dataset_path=folder, difficulties={"easy", "medium"}, max_steps=30)) == 2
    assert get_environment(NAME, difficulties={"n/a"}, max_steps=30).reset()[1]["task_name"] == "unrated"
    params = {"dataset_path": str(folder), "max_steps": 30}
    environment = {"name": NAME, "adapter": "harbor", "difficulties": ["easy", "medium"], "params": params}
    job = JobRun(tmp_path, [], scripted(DECODE), environment=environment)
    job.run()
    assert {row["task_name"]: row["reward"] for row in job.table("rollouts")} == {"decode": 1, "harder": 1}


@pytest.mark.parametrize("method", ["replay", "snapshot_exact"])
def test_the_monte_carlo_example_runs(get_environment, tmp_path, method):
    env = get_environment(NAME, max_steps=30, state_capture_mode=method, snapshot_artifact_root=tmp_path)
    saved_state = env.step(env.reset()[0], Action(text=DECODE)).next_state

    def from_snapshot(env, state):
        return harbor_snapshot_restore(env, state, artifact_root=str(tmp_path))

    with TrajectoryRunner(
        environment=env,
        backend=scripted("cat secret.txt"),
        sampling_params={"temperature": 0.7},
        env_factory=lambda: get_environment(NAME, max_steps=30),
        restore_fn=harbor_restore if method == "replay" else from_snapshot,
    ) as runner:
        trajectories = runner.run_batch_from_states([saved_state] * 3, batch_size=2)
    assert [(each.reward, each.restore_method) for each in trajectories] == [(1, method)] * 3


def test_a_dataset_comes_from_a_registry_by_name_and_version(tmp_path):
    repository = tmp_path / "repository"

    def commit(reward):
        write_task(repository / "graded", f"echo {reward} >/logs/verifier/reward.txt")
        for command in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m."]):
            subprocess.run(["git", *command], cwd=repository, check=True, capture_output=True)
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=repository, text=True).strip()
        return [{"name": "graded", "git_url": repository.as_uri(), "git_commit_id": head, "path": "graded"}]

    registry = [
        {"name": "set", "version": v, "description": "", "tasks": commit(r)} for v, r in (("1", 0.25), ("2", 1))
    ]
    write_files(tmp_path, {"registry.json": json.dumps(registry)})
    environment = {"name": "set@1", "params": {"registry_path": "registry.json"}}
    job = JobRun(tmp_path, [], scripted(), environment=environment)
    cache = {"HOME": str(tmp_path)} if IS_ROOT else {}  # Harbor caches there, and so does rootless Podman.
    assert "Version 3 of dataset set not found" in job.run("environment.name=set@3", expect=2, env=cache)
    job.run(env=cache)
    assert [(row["task_name"], row["reward"]) for row in job.table("rollouts")] == [("graded", 0.25)]
