"""Stopping a job in every way, and running it again."""

import os
import signal
import threading
import uuid
from collections import Counter

import pytest
from support.files import write_files
from support.host import containers, podman, processes_naming
from support.jobs import JobRun, cli, scripted
from support.model_server import steps_taken
from support.tasks import write_task
from support.waiting import wait_for

from llenvs_ray.core.errors import JobError
from llenvs_ray.core.jobfile import load_job
from llenvs_ray.jobs.output import open_output
from llenvs_ray.tasks.catalog import Catalog
from llenvs_ray.tasks.task import load_task


@pytest.mark.parametrize(("method", "kills"), [pytest.param("auto", 1, marks=pytest.mark.own_ray), ("replay", 2)])
def test_after_kill_9_every_branch_hangs_on_the_history_that_it_started_from(tmp_path, model_server, method, kills):
    length, may_end = 2 * kills, threading.Event()

    def respond(request):
        if steps_taken(request) < length:
            return f"sleep .2; echo {uuid.uuid4().hex} >>/log"
        may_end.wait(200)
        return "SUBMIT"

    model_server.respond = respond
    branch = {"rollouts_per_state": 1, "restore": method, "policy": scripted("touch /log; echo log $(cat /log)")}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), model_server.policy, branch=branch)
    kept = []
    for _ in range(kills):
        process, more = job.start(), min(len(job.table("states")) + 2, length + 1)
        wait_for(lambda more=more: job.containers() and len(job.table("states")) >= more and job.table("rollouts"))
        process.kill()
        job.finish(expect=-9)
        assert job.table("rollouts", kind="collect") == []
        kept += job.table("rollouts") + job.table("states")
        wait_for(lambda: not job.leftovers(), 60)
        job.has_own_ray = False
    may_end.set()
    job.run()

    rollouts, states = job.table("rollouts"), job.table("states")
    assert all(row in rollouts + states for row in kept)
    assert len(rollouts) == len({row["rollout_id"] for row in rollouts}) == 1 + (length + 1)
    assert [state["step"] for state in states] == list(range(length + 1))
    assert [state["parent_state_id"] for state in states[1:]] == [state["state_id"] for state in states[:-1]]
    history = job.table("steps", rollout_id=states[0]["rollout_id"])
    assert [step["step"] for step in history] == list(range(length + 1))
    tokens = [step["action"].split()[3] for step in history[:length]]
    for state in states:
        for row in job.table("rollouts", state_id=state["state_id"]):
            first, _ = job.table("steps", rollout_id=row["rollout_id"])
            assert first["observation"].split() == ["log", *tokens[: state["step"]]]
    assert len(job.table("steps")) == (length + 1) * 3
    assert [value["n"] for value in job.table("values")] == [1] * (length + 1)


@pytest.mark.parametrize("stop", [pytest.param(signal.SIGINT, marks=pytest.mark.own_ray), signal.SIGTERM])
def test_ctrl_c_stores_what_has_finished_and_removes_the_containers(tmp_path, model_server, stop):
    answers = iter(["SUBMIT"] * 3)
    model_server.respond = lambda _: next(answers, "sleep 100")
    sections = {"collect": {"trajectories_per_task": 5}, "cluster": {"max_containers": 2}}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), model_server.policy, **sections)
    process = job.start()
    wait_for(lambda: len(model_server.requests) == 5)
    os.killpg(process.pid, stop)
    assert "the same command resumes" in job.finish(expect=130)
    assert [row["status"] for row in job.table("rollouts")] == ["ok"] * 3
    assert job.leftovers() == []

    model_server.respond, job.has_own_ray = lambda _: "SUBMIT", False
    job.run()
    assert len(job.table("rollouts", status="ok")) == 5 and len(model_server.requests) == 7


def test_a_finished_job_can_grow_and_cannot_change(tmp_path):
    task = write_task(tmp_path / "t")
    job = JobRun(tmp_path, task, scripted("touch /a"), branch={"rollouts_per_state": 2})
    job.run()
    before, rows = job.files(), job.table("rollouts")

    for override, cause in [
        ("seed=1", "`seed` was 0, and is now 1"),
        ("policy.commands=[ls]", "`policy.commands`"),
        ("environment.params.max_steps=9", "max_steps` was 30"),
        ("branch.policy={type: oracle}", "`branch.policy.type`"),
        ("branch.rollouts_per_state=1", "can only be raised"),
        ("branch=null", "`branch` was removed"),
    ]:
        changed = load_job(job.path, [override])
        with pytest.raises(JobError) as refusal, open_output(changed, Catalog((load_task(task),), {})):
            pass
        assert cause in str(refusal.value) and "another `output`" in str(refusal.value)
    write_files(task, {"instruction.md": "Do something else."})
    assert "task t was edited" in job.run(expect=2)
    write_task(task)
    assert job.files() == before

    job.run("cluster.max_containers=1", "policy.latency_sec=0.1")
    assert job.table("rollouts") == rows

    job.run("branch.rollouts_per_state=3")
    added = [row for row in job.table("rollouts") if row not in rows]
    assert [(row["rollout_index"], row["restore_method"]) for row in added] == [(2, "snapshot_fs")] * 2
    assert len(job.table("rollouts")) == 7
    assert [(value["n"], value["n_planned"]) for value in job.table("values")] == [(3, 3)] * 2


@pytest.mark.portable
@pytest.mark.own_ray
def test_clean_removes_what_a_killed_run_left_and_nothing_else(tmp_path, play):
    bystander = play()
    stranger = podman("create", "localhost/llenvs-ray-base", "true").strip()
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("sleep 100"))
    process = job.start()
    wait_for(lambda: job.table("states"))
    assert "Another run is writing" in JobRun(tmp_path, tmp_path / "t", scripted("sleep 100")).run(expect=2)
    for daemon in processes_naming(f"daemon serve llenvs-ray-{process.pid}-"):
        os.kill(daemon, signal.SIGKILL)
    os.killpg(process.pid, signal.SIGKILL)
    job.finish(expect=-9)
    assert job.containers()

    cli("clean")
    wait_for(lambda: not job.leftovers(), 20)
    assert bystander("echo alive") == "alive" and len(containers(os.getpid())) == 1
    podman("rm", stranger)


def test_a_dead_podman_service_is_started_again(tmp_path):
    sections = {"collect": {"trajectories_per_task": 4}, "cluster": {"max_containers": 1}}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("sleep .5"), **sections)
    process = job.start()
    wait_for(lambda: job.table("rollouts"))
    (service,) = processes_naming(f"unix:///tmp/llenvs-ray-{process.pid}-")
    os.kill(service, signal.SIGKILL)
    job.finish()
    assert Counter(row["status"] for row in job.table("rollouts")) == {"ok": 4} and job.leftovers() == []


@pytest.mark.own_ray
def test_a_job_that_waits_for_its_clusters_head_says_so_and_can_be_stopped(tmp_path):
    (tmp_path / "cluster").mkdir()
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted(), cluster={"folder": "cluster"})
    process = job.start()
    assert any("Is its head running?" in line for line in process.stdout)
    process.terminate()
    assert process.wait(30) == 130 and job.leftovers() == []
