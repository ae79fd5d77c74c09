"""A task is played as it was when it was loaded, whatever happens to its folder afterwards."""

import shutil

from support.files import write_files
from support.jobs import JobRun
from support.player import Player
from support.tasks import passes_if, write_task
from support.waiting import wait_for


def test_an_environment_builds_sets_up_and_grades_the_task_that_it_loaded(make_env, tmp_path):
    def write(word):
        files = {
            "environment/built": word,
            "steps/a/instruction.md": "Do it.",
            "steps/a/workdir/given": word,
            "tests/shared": word,
        }
        test = f"echo {word} $(cat /built) $(cat given) $(cat /tests/shared)\n{passes_if('true')}"
        return write_task(tmp_path / "t", test, dockerfile="COPY built /", toml='[[steps]]\nname = "a"', files=files)

    env = make_env(write("loaded"))
    write("edited")
    assert Player(env).step("SUBMIT").info["verifier_output"] == "loaded loaded loaded loaded\n"


def test_a_job_plays_the_solution_and_the_tests_that_it_checksummed(tmp_path):
    task = write_task(tmp_path / "t", passes_if("[ -f /done ] && [ -f given ]"), solution="touch /done")
    write_files(task, {"environment/given": ""})
    job = JobRun(tmp_path, task, {"type": "oracle"})
    job.start()
    wait_for((job.output / "manifest.json").exists)
    shutil.rmtree(task)
    write_task(task, "echo 0.5 >/logs/verifier/reward.txt", solution="true")
    job.finish()
    assert [row["reward"] for row in job.table("rollouts")] == [1]
