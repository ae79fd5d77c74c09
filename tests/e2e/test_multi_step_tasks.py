"""Tasks of several steps, separate verifiers and artifacts."""

import json

import pytest
from support.jobs import JobRun, scripted
from support.tasks import JUDGE, PASS, SEPARATE, passes_if, stepped, write_task

from llenvs_ray import LlenvsError

pytestmark = pytest.mark.usefixtures("one_session")


@pytest.mark.parametrize(("strategy", "reward"), [("mean", 0.75), ("final", 1)])
def test_each_step_is_set_up_told_and_graded_in_turn(play, tmp_path, strategy, reward):
    files = {"steps/b/workdir/given": "x", "steps/b/workdir/setup.sh": "cat a given >joined"}
    health = '[steps.healthcheck]\ncommand = "[ -f joined ] && touch healthy"'
    player = play(stepped(tmp_path / "t", f'multi_step_reward_strategy = "{strategy}"', "", health, files))
    assert player.state.observation.prompt == "Write a." and player("echo 0.5 >a; ls") == "a"
    assert player("SUBMIT") == "Write b."
    assert player("echo 1 >b; cat joined; ls -d healthy /tests 2>&-").startswith("0.5\nxhealthy")
    assert player.step("SUBMIT").rewards.total == reward


def test_a_step_below_its_min_reward_ends_the_task(play, tmp_path):
    player = play(stepped(tmp_path / "t", first="min_reward = 0.6"))
    player("echo 0.5 >a; echo 1 >b")
    assert (player.step("SUBMIT").info["stop_reason"], player.result.rewards.total) == ("min_reward", 0.5)


def test_a_step_that_cannot_be_set_up_ends_the_task(play, tmp_path):
    player = play(stepped(tmp_path / "t", files={"steps/b/workdir/setup.sh": "echo broken; exit 3"}))
    info = player.step("SUBMIT").info
    assert info["stop_reason"] == "setup_failed" and "status 3. broken" in info["verifier_output"]


def test_each_step_has_its_own_time_and_steps_not_reached_count_as_0(play, tmp_path):
    player = play(stepped(tmp_path / "t", first="[steps.agent]\ntimeout_sec = 2"))
    assert player("echo 1 >a; sleep 60") == "Write b." and not player.step("true").done
    result = play(stepped(tmp_path / "u"), max_steps=1).step("echo 1 >a")
    assert (result.info["stop_reason"], result.rewards.total) == ("max_steps", 0.5)


@pytest.mark.parametrize("restore", ["replay", "auto"])
def test_a_job_branches_within_and_across_steps_and_keeps_each_steps_artifacts(tmp_path, restore):
    files = {"steps/b/workdir/setup.sh": "touch /set-up", "steps/b/solution/solve.sh": "[ -f /set-up ] && echo 1 >b"}
    task = stepped(tmp_path / "t", 'artifacts = ["/app/a"]', second='artifacts = ["/app/b"]', files=files)
    job = JobRun(tmp_path, task, {"type": "oracle"}, branch={"rollouts_per_state": 1, "restore": restore})
    job.run()
    assert [(value["value"], value["n"]) for value in job.table("values")] == [(1, 1)] * 4
    assert {row["task_step_rewards"] for row in job.table("rollouts")} == {
        json.dumps({name: {"reward": 1.0} for name in "ab"})
    }
    kept = job.output / "artifacts" / job.table("rollouts", kind="collect")[0]["rollout_id"]
    found = sorted(str(path.relative_to(kept)) for path in (job.output / "artifacts").rglob("*") if path.is_file())
    assert found == ["a/app/a", "b/app/a", "b/app/b"]


def test_a_separate_verifier_gets_the_declared_artifacts_and_nothing_else(play, tmp_path):
    condition = "[ -f /is-judge -a ! -e /other -a ! -e /out/x.tmp ] && /run.sh && cat /out/x /logs/artifacts/y /hooked"
    toml = f"""artifacts = ["/run.sh", "/hooked", {{source = "/out", exclude = ["*.tmp"]}}]
{SEPARATE}collect = [{{command = "touch /hooked"}}]"""
    task = write_task(tmp_path / "t", passes_if(condition), toml=toml, files=JUDGE, dockerfile="")
    player = play(task, continue_until_timeout=True)
    info = player.step("SUBMIT").info
    assert (info["process_reward"], info["graded_on"]) == (0, "separate")
    assert player("ls /tests /is-judge /hooked 2>&1 | grep -c 'No such'") == "3"
    player("mkdir -p /out /logs/artifacts; touch /other /out/x{,.tmp} /logs/artifacts/y /run.sh; chmod +x /run.sh")
    assert player.step("SUBMIT").rewards.total == 1


def test_a_separate_verifier_that_gives_no_reward_is_an_error(play, tmp_path):
    player = play(write_task(tmp_path / "t", "true", toml=SEPARATE, files=JUDGE, dockerfile=""))
    player(PASS)
    with pytest.raises(LlenvsError, match="gave no reward"):
        player("SUBMIT")


def test_artifacts_hold_no_link_to_the_host_and_none_of_its_secrets(tmp_path):
    (secret := tmp_path / "secret").write_text("of the host")
    command = f"mkdir -p /out; cd /out; echo sk-0123{{456789,}} >'é x'; ln -s {secret} link; ln -s /etc up; mkfifo pipe"
    declared = 'artifacts = [{source = "/out", destination = "got"}, "/absent"]'
    task = write_task(tmp_path / "t", toml=declared + '\n[verifier]\nenv = {KEY = "${SOME_API_KEY}"}')
    job = JobRun(
        tmp_path, task, scripted(command), branch={"states": [0], "rollouts_per_state": 1}, keep_artifacts="all"
    )
    job.run(env={"SOME_API_KEY": "sk-0123456789"})
    found = {path: text for path, text in job.files().items() if "artifacts" in path.relative_to(job.output).parts}
    places = [job.output / "artifacts" / row["rollout_id"] / "got/é x" for row in job.table("rollouts")]
    assert found == dict.fromkeys(places, b"[redacted] sk-0123\n")
