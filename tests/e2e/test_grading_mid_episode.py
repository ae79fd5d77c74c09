"""An episode can go on after a grading, and the policy sees nothing of that grading."""

import json
import re
import time

import pytest
from support.jobs import JobRun, scripted
from support.model_server import steps_taken
from support.tasks import BASE, FEW_FILES, passes_if, write_task

from llenvs_ray import LlenvsError
from llenvs_ray.sandbox.prepared_task import PreparedTask

pytestmark = pytest.mark.usefixtures("one_session")
CONTINUES = "[agent]\ncontinue_until_timeout = true\ntimeout_sec = 600"
COUNT = "echo the secret; echo $(cat /score 2>/dev/null || echo 0) >/logs/verifier/reward.txt"
# It pauses by `read`, because starting `sleep` so often is costly, above all under gVisor.
WATCHER = """cat >/watch.sh <<'END'
while :; do
    for file in /tests/* /logs/verifier/*; do [ -e "$file" ] && echo "$file" >>/seen; done
    echo >/alive; read -t .02 <>/silent
done
END
touch /seen; mkfifo /silent; setsid bash /watch.sh </dev/null &>/dev/null &
until [ -e /alive ]; do sleep .05; done"""


@pytest.fixture
def no_copies(monkeypatch):
    monkeypatch.setattr(PreparedTask, "why_no_snapshot", lambda *_, **__: "a fault of this test's making")


def check_the_watcher_sees_nothing(play, folder, graded_on, dockerfile=None, gradings=3, **params):
    task = write_task(
        folder, "echo said; sleep .3; " + passes_if("[ -f /done ]"), toml=CONTINUES, dockerfile=dockerfile
    )
    player = play(task, **params)
    player(WATCHER)
    for _ in range(gradings):
        info = player.step("SUBMIT").info
        assert (info["process_reward"], info["graded_on"], info["sequel"]) == (0, graded_on, "fresh_conversation")
    assert (
        player("rm /alive; until [ -e /alive ]; do sleep .05; done; find /tests /logs/verifier/* 2>&-; wc -c </seen")
        == "0"
    )
    assert (
        player("mkdir /tests; touch /tests/bait; until [ -s /seen ]; do sleep .05; done; head -1 /seen")
        == "/tests/bait"
    )
    player("touch /done")
    result = player.step("SUBMIT")
    assert (result.rewards.total, result.info["stop_reason"]) == (1, "submitted")


@pytest.mark.parametrize("mode", ["independent_exec", pytest.param("tmux_session", marks=pytest.mark.portable)])
def test_a_watcher_sees_nothing_of_three_gradings(play, tmp_path, mode):
    check_the_watcher_sees_nothing(play, tmp_path / "t", "copy", text_exec_mode=mode)


def test_a_watcher_sees_nothing_of_a_grading_under_gvisor(play, tmp_path):
    check_the_watcher_sees_nothing(play, tmp_path / "t", "copy", FEW_FILES, gradings=1, environment_type="gvisor")


def test_a_watcher_sees_nothing_of_three_gradings_while_it_is_frozen(play, tmp_path, mode, no_copies):
    check_the_watcher_sees_nothing(play, tmp_path / "t", "frozen", text_exec_mode=mode)


@pytest.mark.portable
def test_what_the_tests_do_to_a_copy_stays_there(play, tmp_path):
    player = play(write_task(tmp_path / "t", f"touch /trace; {COUNT}", toml=CONTINUES))
    assert player.step("SUBMIT").info["graded_on"] == "copy"
    assert "No such file" in player("ls /trace")


def test_a_frozen_grading_keeps_the_tasks_service_and_leaves_no_process(play, tmp_path, no_copies):
    serve = "python3 -m http.server 80 &>/dev/null & until curl -s localhost >/dev/null; do sleep .1; done"
    dockerfile = f"ENTRYPOINT {json.dumps(['bash', '-c', serve + '''; exec "$@" ''', '-'])}"
    test = "setsid sleep 987 & curl -sm 5 localhost >/dev/null && echo 0.5 >/logs/verifier/reward.txt"
    is_up = 'healthcheck = {command = "curl -s localhost"}'
    player = play(write_task(tmp_path / "t", test, dockerfile=dockerfile, toml=CONTINUES, environment=is_up))
    assert player.step("SUBMIT").info["process_reward"] == 0.5
    assert player("pgrep -cxf 'sleep 987'; pgrep -c python3") == "0\n1"


def test_a_frozen_grading_fails_closed_if_a_process_of_the_policys_wakes(play, tmp_path, no_copies):
    player = play(write_task(tmp_path / "t", f"pkill -CONT -f watch.sh; {COUNT}", toml=CONTINUES))
    player(WATCHER)
    with pytest.raises(LlenvsError, match="ran while the tests were there"):
        player("SUBMIT")


def test_a_compose_task_that_cannot_be_dumped_is_graded_in_place_and_the_rows_say_so(tmp_path):
    command = ["sh", "-c", "exec python3 -m http.server 80 3<>/refused.db"]  # It passes for an SQLite database.
    sidecar = {"image": BASE, "command": command, "healthcheck": {"test": "curl -s localhost"}}
    files = {"environment/docker-compose.yaml": json.dumps({"services": {"web": sidecar}})}
    task = write_task(tmp_path / "t", passes_if("curl -s web && [ -f /done ]"), toml=CONTINUES, files=files)
    job = JobRun(tmp_path, task, scripted("SUBMIT", "touch /done"))
    assert "1 rollouts had tests run in place" in job.run()
    assert [step["graded_on"] for step in job.table("steps")] == ["frozen", None, "frozen"]
    assert [(row["reward"], row["graded_in_place"]) for row in job.table("rollouts")] == [(1, True)]


def test_feedback_is_pass_or_fail_and_the_time_left(play, tmp_path):
    player = play(write_task(tmp_path / "t", COUNT, toml=CONTINUES))
    player("echo 0.75 >/score; sleep 1")
    told, seen = player("SUBMIT"), player.state.observation
    assert re.match(r"Do the task.\n\nThe work was submitted and did not pass. You have 5\d\d seconds left", told)
    assert not seen.messages
    assert "secret" not in str(seen) and "0.75" not in str(seen)
    player("echo 1.5 >/score")
    assert player.step("SUBMIT").rewards.total == 1.5


def test_only_a_submit_is_turned_down_and_the_job_can_overrule_the_task(play, tmp_path):
    task = write_task(tmp_path / "t", COUNT, toml=CONTINUES)
    player = play(task, max_steps=2)
    assert not player.step("SUBMIT").done
    assert (player.step("echo 0.5 >/score").info["stop_reason"], player.result.rewards.total) == ("max_steps", 0.5)
    assert play(task, continue_until_timeout=False).step("SUBMIT").done


def test_a_verifier_that_fails_on_an_early_submit_is_an_error_and_not_a_failed_try(play, tmp_path):
    with pytest.raises(LlenvsError, match="gave no reward"):
        play(write_task(tmp_path / "t", "true", toml=CONTINUES))("SUBMIT")


def test_the_agents_time_replaces_the_default_caps_and_running_out_of_it_is_graded(play, tmp_path):
    task = write_task(tmp_path / "t", COUNT, toml="[agent]\ntimeout_sec = 0.001")
    player = play(task, agent_timeout=10_800)
    assert not any(player.step("true").done for _ in range(31))
    result = play(task, agent_timeout=2).step("echo 1 >/score; sleep 60")
    assert (result.info["stop_reason"], result.rewards.total) == ("trajectory_timeout", 1)


def test_process_rewards_follow_active_time(play, tmp_path):
    player = play(write_task(tmp_path / "t", COUNT), process_reward_seconds=3)
    assert "process_reward" not in player.step("echo 0.25 >/score").info
    assert player.step("sleep 3").info["process_reward"] == 0.25
    assert "process_reward" not in player.step("true").info


def test_a_job_stores_process_rewards_on_its_states(tmp_path):
    commands = ["echo 0.25 >/score", "true", "echo junk >/score", "true", "echo 0.5 >/score", "true"]
    job = JobRun(tmp_path, write_task(tmp_path / "t", COUNT), scripted(*commands), {"process_reward_steps": 2})
    job.run()
    states = job.table("states")
    assert [state["process_reward"] for state in states] == [None, None, 0.25, None, 0, None, 0.5]
    assert "Failed to parse" in states[4]["grading_error"] and states[2]["graded_on"] == "copy"
    assert [(row["reward"], row["graded_in_place"]) for row in job.table("rollouts")] == [(0.5, False)]


@pytest.mark.parametrize(
    ("way", "feedback", "restore"),
    [("same_conversation", "diagnostic", "replay"), ("fresh_conversation", "binary", "auto")],
)
def test_a_model_goes_on_after_a_submit_and_so_do_its_branches(tmp_path, model_server, way, feedback, restore):
    def respond(request):
        last = request["messages"][-1]["content"]
        return "echo 1 >/score" if "did not pass" in last else "SUBMIT"

    model_server.respond = respond
    params = {"continue_until_timeout": True, "continue_mode": way, "verifier_feedback": feedback}
    branch = {"states": [1], "rollouts_per_state": 1, "restore": restore}
    job = JobRun(tmp_path, write_task(tmp_path / "t", COUNT), model_server.policy, params, branch=branch)
    job.run()
    parent, child = (each for each in model_server.requests if "did not pass" in each["messages"][-1]["content"])
    assert parent["messages"] == child["messages"] and steps_taken(parent) == (way == "same_conversation")
    assert ("the secret" in str(parent)) == (disclosed := feedback == "diagnostic")
    assert [(row["reward"], row["diagnostic_feedback"]) for row in job.table("rollouts")] == [(1, disclosed)] * 2
    assert job.table("rollouts", kind="branch")[0]["restore_faithful"]
    assert job.table("steps", step=1)[0]["prompt_extends"] is (None if way == "same_conversation" else False)


def test_a_model_that_thinks_past_its_time_is_still_graded(tmp_path, model_server):
    model_server.respond = lambda request: time.sleep(900) if steps_taken(request) else "echo 1 >/score"
    job = JobRun(tmp_path, write_task(tmp_path / "t", COUNT), model_server.policy, {"agent_timeout": 4})
    job.run()
    assert [(row["stop_reason"], row["reward"]) for row in job.table("rollouts")] == [("trajectory_timeout", 1)]
    assert [step["late"] for step in job.table("steps")] == [False, True]


def test_a_job_without_grading_needs_no_tests_and_gives_no_numbers(tmp_path):
    task = write_task(tmp_path / "t", toml=CONTINUES)
    (task / "tests/test.sh").unlink()
    job = JobRun(tmp_path, task, scripted(), {"verify": False}, branch={"rollouts_per_state": 1})
    job.run()
    assert [(row["status"], row["reward"]) for row in job.table("rollouts")] == [("ok", None)] * 2
    assert job.table("values") == []
