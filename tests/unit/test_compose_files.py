"""How a task's compose file is read, and what is refused."""

import pytest
from support.compose_tasks import CONVERTED, FILE, SHOP, compose_task
from support.files import write_files

from llenvs_ray import LlenvsError
from llenvs_ray.tasks.task import load_task


@pytest.mark.parametrize(
    ("compose", "cause"),
    [
        *(
            (f"services: {{main: {{{field}: [x]}}}}", f"`services.main.{field}` is not supported")
            for field in ("secrets", "configs", "profiles", "devices")
        ),
        ("services: {}\nnetworks: {back: {external: true}}", "`networks.back.external` is not supported"),
        ("services: {main: {networks: [back]}}", "back is not declared"),
        ("services: {main: {env_file: /etc/environment}}", "outside the task's folder"),
        ("services: {main: {env_file: ../tests/test.sh}}", "would show the tests or the solution"),
        ("services: {main: {env_file: absent}}", "absent is not a file"),
        ("services: {}\nvolumes: {data: {external: true}}", "`volumes.data.external` is not supported"),
        ("services: {main: {volumes: [/var/run/docker.sock:/sock]}}", "outside the task's folder"),
        ("services: {main: {volumes: [~/.ssh:/keys]}}", "outside the task's folder"),
        ("services: {main: {build: ../..}}", "outside the task's folder"),
        *(
            (f"services: {{{name}: {{image: x, volumes: ['{mount}']}}}}", "would show the tests or the solution")
            for name, mount in [
                ("main", "../tests:/peek"),
                ("main", "${CONTEXT_DIR}/..:/task"),
                ("main", "../solution/solve.sh:/hint"),
                ("db", "../tests:/tests"),
            ]
        ),
        ("services: {main: {build: ../tests}}", "would show the tests or the solution"),
        ("services: {main: {privileged: true}}", "main needs privileges"),
        ("services: {main: {cap_add: [NET_ADMIN]}}", "main needs privileges"),
        ("services: {main: {network_mode: host}}", "main needs privileges"),
        ("services: {main: {network_mode: 'service:db'}}", "service:db, which is not supported"),
        ("services: {main: {deploy: {resources: {reservations: {devices: [{count: 1}]}}}}}", "needs a GPU"),
        ("services: {main: {deploy: {replicas: 2}}}", "replicas` is wrong"),
        ("services: {main: {mem_limit: lots}}", "should be a size"),
        ("services: {main: {cpus: nan}}", "cpus` is wrong"),
        ("services: {main: {hostname: 'a b'}}", "hostname` is wrong"),
        ("services: {main: {build: {dockerfile: files/Other.Dockerfile, args: [OPENAI_API_KEY]}}}", "secret"),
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


@pytest.mark.parametrize(
    ("stated", "main", "limits"),
    [
        ("cpus = 2\nmemory_mb = 300", "", (2, 300)),
        ("", "", (None, None)),
        ("", "cpus: 0.5, mem_limit: 1.5g", (0.5, 1536)),
        ("cpus = 2\nmemory_mb = 300", "deploy: {resources: {limits: {cpus: '1', memory: 64MB}}}", (1, 64)),
    ],
)
def test_the_compose_files_limits_replace_those_of_the_task(tmp_path, monkeypatch, stated, main, limits):
    monkeypatch.setenv("MEMORY", "1G")
    compose = f"services: {{main: {{{main}}}}}" if main else CONVERTED
    task = load_task(compose_task(tmp_path, compose, dockerfile="", environment=stated))
    assert (task.refusal(own_runtime=True), task.services, (task.cpus, task.memory_mb)) == (None, {}, limits)


def test_a_build_argument_from_the_host_makes_another_image(tmp_path, monkeypatch):
    task, images = compose_task(tmp_path, "services: {main: {build: {args: [VERSION]}}}", dockerfile=""), set()
    for version in "121":
        monkeypatch.setenv("VERSION", version)
        images.add(load_task(task).image.identity)
    assert len(images) == 2


def test_variables_come_from_env_files_also_as_windows_saves_them(tmp_path):
    compose = "services: {main: {env_file: [a.env, {path: absent, required: false}], environment: {LAST: own}}}"
    lines = ["\ufeffFIRST=${GIVEN}", "# A comment", "", 'export SECOND="$FIRST é"', "KEPT='$FIRST'", "LAST=file"]
    files = {"environment/a.env": "\r\n".join(lines), "environment/.env": "GIVEN=1"}
    task = load_task(write_files(compose_task(tmp_path, compose), files))
    assert task.main.env == {"FIRST": "1", "SECOND": "1 é", "KEPT": "$FIRST", "LAST": "own"}
    assert "secret" in str(
        load_task(write_files(tmp_path, {"environment/a.env": "A=$OPENAI_API_KEY"})).why_needs_harbor
    )
