"""How a task's compose file is read, and what is refused."""

import pytest
from support.compose_tasks import FILE, SHOP, compose_task
from support.files import write_files

from llenvs_ray import LlenvsError
from llenvs_ray.tasks.task import load_task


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
