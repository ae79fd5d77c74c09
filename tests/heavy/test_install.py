"""The package works when it is installed from a wheel or a git URL, without a checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pyarrow.dataset
import pytest
from support.files import files_in
from support.paths import ROOT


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
