"""Compose tasks on the engine's own Podman runtime."""

import os
import time

import pytest
from support import BASE, JobRun, Player, containers, leftovers, passes_if, scripted, write_files, write_task

from llenvs_ray import LlenvsError
from llenvs_ray.tasks.task import load_task

FILE = "environment/docker-compose.yaml"
SHOP = f"""
x-check: &check
  test: curl -sf localhost
  interval: 500ms
  retries: 60
services:
  main:
    working_dir: /work
    environment: [ROLE=main, "PRICE=$$5", "FROM_HOST=${{FROM_HOST:-none}}"]
    volumes: ["shared:/shared:ro", "./site:/site", "${{HOST_VERIFIER_LOGS_PATH}}:${{ENV_VERIFIER_LOGS_PATH}}"]
    depends_on:
      web: {{condition: service_healthy}}
      seed: {{condition: service_completed_successfully}}
  web:
    image: {BASE}
    entrypoint: [sh, -c]
    command: ["sleep 1; exec python3 -m http.server 80"]
    working_dir: /site
    volumes: [{{type: bind, source: ./site, target: /site}}]
    expose: [80]
    healthcheck: *check
  files:
    build: {{context: files, dockerfile: Other.Dockerfile}}
    healthcheck: *check
  seed:
    image: {BASE}
    command: sh -c 'until curl -s files/name >/shared/seen; do sleep .1; done; echo $$FLAG >>/shared/seen'
    environment: {{FLAG: no}}
    volumes: [shared:/shared]
    depends_on: [files]
volumes:
  shared:
"""
FILES = f"""FROM {BASE}
WORKDIR /srv
RUN echo files >name && rm /usr/bin/bash
CMD ["python3", "-m", "http.server", "80"]
"""


def compose_task(folder, compose, test=None, **settings):
    files = {FILE: compose, "environment/site/name": "web\n", "environment/files/Other.Dockerfile": FILES}
    return write_task(folder, test or passes_if("curl -sf web/mine"), files=files, **settings)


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
    process, counts = job.start(), []
    while process.poll() is None:
        counts.append(len(job.containers("--all")))
        time.sleep(0.2)
    job.finish()
    assert max(counts) == 8 and [value["value"] for value in job.table("values")] == [0, 1]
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


@pytest.mark.parametrize(
    ("compose", "cause"),
    [
        *(
            (f"services: {{main: {{{field}: [x]}}}}", f"`services.main.{field}` is not supported")
            for field in ("ports", "networks", "secrets", "configs", "profiles", "devices", "privileged")
        ),
        ("services: {}\nnetworks: {back: {}}", "`networks` is not supported"),
        ("services: {}\nvolumes: {data: {external: true}}", "`volumes.data.external` is not supported"),
        ("services: {main: {volumes: [/var/run/docker.sock:/sock]}}", "outside the task's environment"),
        ("services: {main: {volumes: [../tests:/peek]}}", "outside the task's environment"),
        ("services: {main: {build: ..}}", "outside the task's environment"),
        ("services: {main: {volumes: [data:/data]}}", "data is not declared"),
        ("services: {main: {depends_on: [db]}}", "db, which is no service"),
        ("services: {main: {depends_on: [a]}, a: {image: x, depends_on: [main]}}", "circle"),
        ("services: {db: {}}", "neither `image` nor `build`"),
        ("services: {db: {build: site}}", "site/Dockerfile is not a file"),
        ("services: {db: {image: x, environment: [OPENAI_API_KEY]}}", "secret OPENAI_API_KEY"),
        ("services: {db: {image: '${UNSET_HERE:?}'}}", "needs the variable UNSET_HERE"),
        ("services: {db: {image: x, healthcheck: {test: a, interval: soon}}}", "duration"),
        ("services: [", "not valid YAML"),
        ("", "`services`"),
        (
            "a: &a [1]\n"
            + "".join(f"{y}: &{y} [{f'*{x},' * 9}]\n" for x, y in zip("abcdefgh", "bcdefghi", strict=True)),
            "values",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_not_supported_is_refused_before_anything_starts(make_env, tmp_path, compose, cause):
    with pytest.raises(LlenvsError, match=rf"docker-compose\.yaml: .*{cause}"):
        make_env(compose_task(tmp_path / "t", compose))


def test_a_compose_file_from_windows_means_the_same(tmp_path):
    clean = load_task(compose_task(tmp_path, SHOP)).services
    assert load_task(write_files(tmp_path, {FILE: "\ufeff" + SHOP.replace("\n", "\r\n")})).services == clean != {}
