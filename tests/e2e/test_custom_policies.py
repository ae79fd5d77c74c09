"""A user's class and Harbor's agents as policies, and the engine's runtimes under `harbor run`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support.host import leftovers
from support.jobs import IMPORTABLE, JobRun, scripted
from support.paths import CLI
from support.tasks import JUDGE, SEPARATE, passes_if, stepped, write_task

from llenvs_ray import LlenvsError, TrajectoryRunner, harbor_restore

FINISHER = {"type": "harbor", "agent": "support.own_agents:Finisher", "env": {"WORD": "done"}}


def tasks_that_want(folder, counted, *names):
    test = passes_if(f"[ \"$(xargs </counted)\" = '{counted}' ]")
    return [write_task(folder / name, test, files={"instruction.md": name}) for name in names]


def test_a_class_plays_and_its_branches_inherit_its_memory(tmp_path):
    policy = {"type": "python", "import_path": "support.own_agents:Counter", "kwargs": {"upto": 2}}
    tasks = tasks_that_want(tmp_path, "1 2", "count", "explode")
    job = JobRun(tmp_path, tasks, policy, branch={"rollouts_per_state": 1})
    job.run(expect=1, env=IMPORTABLE)
    assert [value["value"] for value in job.table("values", task_name="count")] == [1, 1, 1]
    failed = job.table("rollouts", task_name="explode")[0]
    assert (failed["error"], failed["reward"]) == ("policy_failed", None) and "own_agents.py" in failed["error_message"]


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"type": "python", "import_path": "support.own_agents:Counter"}, "upto"),
        ({"type": "harbor", "agent": "no-such-agent"}, "no-such-agent"),
    ],
)
def test_a_policy_that_cannot_be_made_stops_the_job(tmp_path, policy, cause):
    job = JobRun(tmp_path, write_task(tmp_path / "t"), policy)
    assert cause in job.run(expect=2, env=IMPORTABLE) and job.table("rollouts") == []


def test_an_agent_of_harbors_runs_whole_and_is_graded_when_its_time_is_up(tmp_path):
    job = JobRun(
        tmp_path, tasks_that_want(tmp_path, "done", "work", "dawdle", "explode"), FINISHER, {"agent_timeout": 5}
    )
    job.run(expect=1, env=IMPORTABLE)
    columns = ("reward", "stop_reason", "error", "prompt_tokens")
    assert {row["task_name"]: [row[name] for name in columns] for row in job.table("rollouts")} == {
        "work": [1, "submitted", None, 30],
        "dawdle": [1, "trajectory_timeout", None, 30],
        "explode": [None, "error", "policy_failed", None],
    }
    assert [path.read_text() for path in job.output.glob("artifacts/*/logs/agent/own.txt")] == ["log\n"] * 2


def test_an_agent_of_harbors_takes_over_in_a_restored_container(tmp_path):
    branch = {"policy": FINISHER, "rollouts_per_state": 1}
    job = JobRun(tmp_path, tasks_that_want(tmp_path, "1 done", "work"), scripted("echo 1 >/counted"), branch=branch)
    job.run(env=IMPORTABLE)
    assert [value["value"] for value in job.table("values")] == [0, 1]


def test_an_agent_by_name_plays_each_step_of_a_task_and_is_never_replayed(make_env, tmp_path):
    env = make_env(stepped(tmp_path / "t"), runtime_probing=True)
    with TrajectoryRunner(env, {"type": "harbor", "agent": "oracle"}) as runner:
        (played,) = runner.run_batch_from_states([env.reset()[0]])
    middle, end = (transition.next_state for transition in played.transitions)
    assert played.reward == 1 and middle.hidden.fingerprint.files != end.hidden.fingerprint.files
    with pytest.raises(LlenvsError, match="cannot be replayed"):
        harbor_restore(env, middle)


@pytest.mark.parametrize("kind", ["PodmanEnvironment", pytest.param("GvisorEnvironment", marks=pytest.mark.user)])
def test_harbor_runs_its_trials_in_our_containers(tmp_path, kind):
    tasks = tmp_path / "tasks"
    stepped(tasks / "steps", files={"steps/b/solution/solve.sh": "#!/bin/bash\necho 0.5 >/app/b\n"})
    judged = {"toml": f'artifacts = ["/out"]\n{SEPARATE}', "files": JUDGE, "dockerfile": "", "solution": "touch /out"}
    write_task(tasks / "judged", passes_if("[ -f /is-judge -a -f /out ]"), **judged)
    offline = {"HARBOR_TELEMETRY": "0", "LITELLM_OFFLINE_MODE": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    command = [Path(CLI).with_name("harbor"), "run", "-p", tasks, "-a", "oracle", "--env", f"llenvs_ray:{kind}"]
    with subprocess.Popen([*command, "-o", tmp_path / "jobs"], env=os.environ | offline, cwd=tmp_path) as harbor:
        assert harbor.wait(600) == 0
    results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert [result["exception_info"] for result in results] == [None, None]
    rewards = {result["task_name"]: result["verifier_result"]["rewards"]["reward"] for result in results}
    assert rewards == {"steps": 0.75, "judged": 1} and leftovers(harbor.pid) == []
