"""What a user gets who installs the package, and has no checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pyarrow.dataset
import pytest
from support import BASE, STARTER, cli, own_store, write_files

ROOT = Path(__file__).parents[2]


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def call(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def uv():
    return shutil.which("uv") or ROOT / ".tools/uv/bin/uv"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed in a repository of its own, because the checkout may be none."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "llenvs_ray", folder / "llenvs_ray", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "--message=Package"]):
        call(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture
def wheel(uv, repository, tmp_path):
    """Built from the source archive, so that it holds no more than that does."""
    call(uv, "build", "--python", sys.executable, "--out-dir", tmp_path / "dist", cwd=repository)
    (path,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(path) as archive:
        packed = {name.removeprefix("llenvs_ray/") for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == files_in(ROOT / "llenvs_ray").keys() and "py.typed" in packed
    return path


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.heavy
@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_installed_package_runs_its_example(uv, source, request, tmp_path):
    call(uv, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    pinned = ["--constraint", ROOT / "requirements.txt"]  # These are in uv's cache.
    call(uv, "pip", "install", "--python", "venv", *pinned, request.getfixturevalue(source), cwd=tmp_path)
    (installed,) = tmp_path.glob("venv/lib/*/site-packages/llenvs_ray")
    assert files_in(installed) == files_in(ROOT / "llenvs_ray")

    program = tmp_path / "venv/bin/llenvs-ray"
    call(program, "init", "first", cwd=tmp_path)
    call(program, "run", "first/job.yaml", "branch.states=[5, 6]", "branch.rollouts_per_state=1", cwd=tmp_path)
    values = pyarrow.dataset.dataset(tmp_path / "first/runs/example/values").to_table().sort_by("step")
    assert values["value"].to_pylist() == [1, 0]


def test_the_declared_dependencies_are_those_that_are_imported():
    modules = set()
    for path in (ROOT / "llenvs_ray").rglob("*.py"):
        modules.update(re.findall(r'import_module[(,] ?"(\w+)"', text := path.read_text()))
        for node in ast.walk(ast.parse(text)):
            match node:
                case ast.Import(names=names):
                    modules.update(alias.name.partition(".")[0] for alias in names)
                case ast.ImportFrom(module=name, level=0):
                    modules.add(name.partition(".")[0])
    providers = packages_distributions()
    imported = {providers[name][0] for name in modules - {"llenvs_ray", *sys.stdlib_module_names}}
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {name.lower().replace("_", "-") for name in imported} == {re.match(r"[\w-]+", each)[0] for each in declared}


def test_init_writes_the_example_beside_other_files_and_says_what_to_run(tmp_path):
    folder = write_files(tmp_path / "my jobs", {"notes.txt": "mine"})
    assert cli("init", folder).stdout.endswith(f"llenvs-ray run '{folder}/job.yaml'\n")
    assert files_in(folder) == files_in(STARTER) | {"notes.txt": b"mine"}


def test_without_the_base_image_the_example_is_on_a_public_one(tmp_path):
    said = cli("init", tmp_path / "new/first", env=own_store(tmp_path / "store")).stdout
    written = files_in(tmp_path / "new/first")
    assert "the first run pulls" in said and not any(BASE.encode() in content for content in written.values())
    assert written["tasks/broken-backup/environment/Dockerfile"].startswith(b"FROM docker.io/library/debian:")


@pytest.mark.parametrize(
    ("mine", "message"),
    [("first/job.yaml", "job.yaml exists"), ("first/tasks/a/task.toml", "tasks exists"), ("first", "is no folder")],
)
def test_init_overwrites_nothing(tmp_path, mine, message):
    write_files(tmp_path, {mine: "mine"})
    assert message in cli("init", tmp_path / "first", expect=2).stderr
    assert files_in(tmp_path) == {mine: b"mine"}


def test_help_imports_none_of_the_large_packages():
    said = cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in said.splitlines()}
    assert "typer" in imported and not imported & {"harbor", "ray", "pyarrow", "pydantic", "podman", "rich"}
