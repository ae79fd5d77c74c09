"""Compose tasks on the engine's own Podman runtime."""

import os

import pytest
from support.compose_tasks import SHOP, compose_task
from support.files import write_files
from support.host import containers, leftovers
from support.jobs import JobRun, scripted
from support.player import Player
from support.tasks import BASE

from llenvs_ray import LlenvsError


@pytest.mark.portable
def test_services_find_each_other_by_name_and_each_rollout_has_its_own(play, tmp_path, monkeypatch):
    monkeypatch.setenv("FROM_HOST", "host")
    task = compose_task(tmp_path / "shop", SHOP, dockerfile="")
    first, second = play(task), play(task, text_exec_mode="tmux_session")
    assert first("curl -s web/name files/name; cat /shared/seen; echo $PWD $ROLE $PRICE $FROM_HOST").split() == [
        *("web", "files", "files", "no"),
        *("/work", "main", "$5", "host"),
    ]
    assert "Read-only" in first("touch /shared/new")
    assert first("curl -s localhost || grep -cP '^\\w+\\t00000000' /proc/net/route") == "0"
    first("echo mine >/site/mine")
    with pytest.warns(UserWarning, match="not compared: the other services"):
        (env,) = first.env.fork()
    with env:
        assert (env.state.metadata.info["restore_method"], Player(env, env.state)("curl -s web/mine")) == (
            "replay",
            "mine",
        )
    assert [run.step("SUBMIT").rewards.total for run in (first, second)] == [1, 0]
    assert not (task / "environment/site/mine").exists() and containers(os.getpid(), "--all") == []
    first.env.close(), second.env.close()
    assert leftovers(os.getpid()) == []


@pytest.mark.root
def test_a_task_with_a_network_keeps_its_way_out(play, tmp_path):
    build = "{context: files, dockerfile: Other.Dockerfile}"
    compose = f"services:\n  files:\n    build: {build}\n    healthcheck: {{test: curl localhost}}"
    task = write_files(compose_task(tmp_path / "t", compose, dockerfile=""), {"task.toml": ""})
    assert play(task)("curl -s files/name; grep -cP '^\\w+\\t00000000' /proc/net/route") == "files\n1"


def test_a_job_replays_and_counts_sidecars_against_its_limit(tmp_path):
    task = compose_task(tmp_path / "shop", SHOP, dockerfile="")
    branch = {"rollouts_per_state": 2, "policy": scripted(), "count_unfaithful": True}
    job = JobRun(tmp_path, task, scripted("touch /site/mine"), branch=branch, cluster={"max_containers": 9})
    job.start()
    most = job.most_containers("--all")
    job.finish()
    assert most == 8 and [value["value"] for value in job.table("values")] == [0, 1]
    ways = {(row["restore_method"], row["restore_reason"]) for row in job.table("rollouts", kind="branch")}
    assert (
        ways == {("replay", "a compose task has no snapshots; not compared: the other services")}
        and job.leftovers() == []
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("command: sh -c 'echo no config; exit 3', healthcheck: {test: 'false'}", "db exited with status 3. no config"),
        ("command: sleep 99, healthcheck: {test: 'echo ill; false', interval: 10ms}", "never passed.*ill"),
        ("command: nosuch", "nosuch"),
    ],
)
def test_a_sidecar_that_does_not_come_up_is_named_and_all_are_removed(play, tmp_path, settings, cause):
    task = compose_task(tmp_path / "t", f"services: {{db: {{image: {BASE}, {settings}}}}}", dockerfile="")
    with pytest.raises(LlenvsError, match=cause):
        play(task)
    assert containers(os.getpid(), "--all") == []
