"""Compose tasks on the engine's own runtime, and their snapshots."""

import json
import os
import subprocess
from dataclasses import replace

import pytest
from support.compose_tasks import FILE, SHOP, VAULT, compose_task
from support.files import write_files
from support.host import containers, first_processes, leftovers, remove_from_outside
from support.jobs import JobRun, scripted
from support.player import Player
from support.restore_lab import do
from support.tasks import BASE, passes_if
from support.waiting import wait_for

from llenvs_ray import LlenvsError
from llenvs_ray.core.errors import ContainerLostError, SnapshotError
from llenvs_ray.env.policy import Decision
from llenvs_ray.restore.clone import clone
from llenvs_ray.runtimes.launchers.podman.launcher import PodmanLauncher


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
    (env,) = first.env.fork()
    with env:
        copy = Player(env, env.state)
        assert env.state.metadata.info["restore_method"] == "snapshot_exact"
        assert copy("curl -s web/mine; cat /shared/seen; echo other >/site/mine").split() == ["mine", "files", "no"]
        assert (copy("curl -s web/mine"), first("curl -s web/mine")) == ("other", "mine")
    assert [run.step("SUBMIT").rewards.total for run in (first, second)] == [1, 0]
    assert not (task / "environment/site/mine").exists() and containers(os.getpid(), "--all") == []
    first.env.close(), second.env.close()
    assert leftovers(os.getpid()) == []


def _vault_container(episode):
    """The services are numbered from `main` on, and the only other sidecar has ended."""
    return max(name for name in first_processes(os.getpid()) if name.startswith(episode.sandbox.container.name))


async def _save_exactly(lab, episode):
    saved = await lab.save(episode, "auto")
    assert (saved[0].restore.method, saved[0].restore.faithful) == ("snapshot_exact", True), saved[0].restore.reason
    return saved


@pytest.mark.portable
async def test_copies_have_every_services_memory_files_and_connections(lab):
    live = await lab.start("tmux_session", dockerfile="", files=VAULT)
    token = await do(live, "exec 5<>/dev/tcp/vault/7000; echo first >&5; read -u 5 token _; echo $token")
    await do(live, "head -c 5000000 /dev/urandom >/data/large")
    first, second = [lab.store.get((await _save_exactly(lab, live))[0].snapshot_id).capture for _ in range(2)]
    added = {name for layer in second.project.volumes for name in layer.split("+")} - set(first.blobs)
    assert sum((lab.store.blobs.folder / name).stat().st_size for name in added) < 100_000

    # The vault is kept from reading, until more is under way than the buffers of its socket hold.
    await do(live, "echo wait >&5; (head -c 3000000 /dev/zero | tr '\\0' x; echo) >&5 & sleep .2")
    saved = await _save_exactly(lab, live)
    copies = [(await lab.restore(saved))[0] for _ in range(2)]
    copies.append(await lab.copy(copies[0], "snapshot_exact"))
    for number, each in enumerate((*copies, live)):
        await do(each, f"touch /data/go; read -u 5 _; read -u 5 _ size _; echo own{number} >&5; read -u 5 answer")
        assert await do(each, "echo $size $answer") == f"3000000 {token} 4 vault image 4 4 own{number}"
    for number, each in enumerate((*copies, live)):
        shown = await do(each, "cut -c-5 /data/log /data/seeded; head -c 4 /data/mapped")
        assert shown.split() == ["first", "wait", "xxxxx", f"own{number}", "once", f"own{number}"]

    copy, way = await lab.restore(await lab.save(live, "snapshot_fs"))
    assert (way.method, way.faithful) == ("snapshot_fs", False) and "services are running: vault" in way.reason
    again = await do(copy, "exec 6<>/dev/tcp/vault/7000; echo new >&6; head -n 1 <&6; cat /data/seeded")
    assert again.split()[0] != token and again.split()[-3:] == ["1", "new", "once"]

    rebuilt = replace(lab.prepared, sidecars=lab.prepared.sidecars | {"vault": lab.prepared.image})
    with pytest.raises(SnapshotError, match="service vault was rebuilt"):
        await clone(rebuilt, lab.store, saved[0].snapshot_id)


async def test_volumes_need_no_dump_and_a_program_can_lie_in_a_mount(lab):
    seed = {"image": BASE, "command": "/seed.sh", "volumes": ["data:/var/run/data", "./seed.sh:/seed.sh"]}
    main = {"volumes": ["data:/data"], "depends_on": {"seed": {"condition": "service_completed_successfully"}}}
    compose = json.dumps({"services": {"main": main, "seed": seed}, "volumes": {"data": None}})
    script = write_files(lab.folder / "task", {"environment/seed.sh": "#!/bin/sh\necho once >>/run/data/log\n"})
    (script / "environment/seed.sh").chmod(0o755)
    live = await lab.start(dockerfile="", files={FILE: compose})
    for method, restored_by in (("auto", "snapshot_fs"), *[("snapshot_exact",) * 2] * 2):
        expected = await do(live, f"echo {method} >>/data/log; cat /data/log")
        copy, way = await lab.restore(await lab.save(live, method))
        assert (way.method, way.faithful, await do(copy, "cat /data/log")) == (restored_by, True, expected)
    assert expected.split()[:2] == ["once", "auto"]


@pytest.mark.root
def test_a_task_with_a_network_keeps_its_way_out(play, tmp_path):
    build = "{context: files, dockerfile: Other.Dockerfile}"
    compose = f"services:\n  files:\n    build: {build}\n    healthcheck: {{test: curl localhost}}"
    run = play(write_files(compose_task(tmp_path / "t", compose, dockerfile=""), {"task.toml": ""}))
    look = "curl -s files/name; grep -cP '^\\w+\\t00000000' /proc/net/route"
    (env,) = run.env.fork()
    with env:
        assert run(look) == Player(env, env.state)(look) == "files\n1"


@pytest.mark.root
async def test_a_sidecars_connection_to_another_host_is_a_loss(lab):
    """The other host is a second address of the sidecar's own network namespace."""
    live = await lab.start(dockerfile="", files=VAULT)
    inside = ["nsenter", f"--target={first_processes(os.getpid())[_vault_container(live)]}", "--net"]
    subprocess.run(
        [*inside, "ip", "route", "add", "local", "10.214.0.0/24", "dev", "lo", "src", "127.0.0.1"], check=True
    )
    holding = "exec 5<>/dev/tcp/10.214.0.1/7000; echo; read"
    with subprocess.Popen([*inside, "bash", "-c", holding], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        restore = (await lab.save(live, "auto"))[0].restore
    assert restore.method == "replay" and "a connection is open from vault to another host" in restore.reason


def test_a_job_branches_from_snapshots_and_counts_sidecars_against_its_limit(tmp_path):
    task = compose_task(tmp_path / "shop", SHOP, dockerfile="")
    branch = {"rollouts_per_state": 2, "policy": scripted()}
    job = JobRun(tmp_path, task, scripted("touch /site/mine"), branch=branch, cluster={"max_containers": 7})
    job.start()
    most = job.most_containers("--all")
    job.finish()
    assert 3 <= most <= 5 and [value["value"] for value in job.table("values")] == [0, 1]
    ways = {(row["restore_method"], row["restore_faithful"]) for row in job.table("rollouts", kind="branch")}
    assert ways == {("snapshot_exact", True)} and job.leftovers() == []


async def test_undelivered_data_refuses_a_dump_and_a_killed_sidecar_is_a_lost_container(lab):
    live = await lab.start(dockerfile="", files=VAULT)
    await do(live, "{ echo wait; head -c 300000 /dev/zero; } >/dev/tcp/vault/7000")
    restore = (await lab.save(live, "auto"))[0].restore
    assert restore.method == "replay" and "its data is still under way" in restore.reason
    await do(live, "exec 5<>/dev/tcp/vault/7000")
    remove_from_outside(vault := _vault_container(live))
    wait_for(lambda: vault not in first_processes(os.getpid()))
    with pytest.raises(ContainerLostError):
        await live.advance(Decision("SUBMIT"))
    with pytest.raises(ContainerLostError):
        await lab.save(live, "auto")


def test_tests_in_mid_episode_run_on_a_copy_of_all_services(play, tmp_path):
    test = passes_if("curl -sf web/mine") + "; touch /site/tested"
    run = play(compose_task(tmp_path / "shop", SHOP, test, dockerfile=""), continue_until_timeout=True)
    assert not run.step("SUBMIT").terminated and run("ls /site; touch /site/mine") == "name"
    assert run.step("SUBMIT").rewards.total == 1


async def test_podman_runs_the_services_where_the_native_launcher_cannot_and_takes_no_snapshot(lab):
    lab.runtime = replace(lab.runtime, launcher=PodmanLauncher())
    live = await lab.start(dockerfile="", files=VAULT)
    answer = await do(live, "exec 5<>/dev/tcp/vault/7000; echo a >&5; head -n 1 <&5; cat /data/log /data/seeded")
    assert answer.split()[2:] == ["vault", "image", "1", "1", "a", "a", "once"]
    restore = (await lab.save(live, "auto"))[0].restore
    assert restore.method == "replay" and "Podman started these services" in restore.reason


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
