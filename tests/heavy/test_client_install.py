"""The client installs beside the trainers and their model servers, and runs on the oldest Python that it names."""

import shutil
import subprocess

import pytest
from support.paths import ROOT
from support.service import Service
from support.tasks import write_task

UV = shutil.which("uv") or ROOT / ".tools/uv/bin/uv"
CALLER = """import asyncio, sys, llenvs_ray_client.trl
from llenvs_ray_client import AsyncClient, Client

with Client.from_folder(sys.argv[1]).episode(task="t") as episode:
    episode.reply("SUBMIT")
group = asyncio.run(AsyncClient.from_folder(sys.argv[1]).rollouts(state_id=episode.rollout.state_ids[0], n=2))
print(sys.version_info[:2], [each.reward for each in group])"""


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("package", ["vllm", "sglang", "trl", "verl", "skyrl"])
def test_it_moves_no_version_of_a_trainers_environment(package):
    def resolved(*packages):
        options = ["--quiet", "--python-version=3.12", "--no-header", "--no-annotate", "--prerelease=if-necessary"]
        return set(output_of(UV, "pip", "compile", *options, "-", input="\n".join(packages), cwd=ROOT).splitlines())

    assert resolved(package) < resolved(package, "./client")


def test_it_works_on_python_3_10_with_httpx_alone(tmp_path):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, for an older Python")
    output_of("micromamba", "create", "-y", "-p", tmp_path / "old", "-c", "conda-forge", "python=3.10")
    output_of(UV, "pip", "install", "--python", python := tmp_path / "old/bin/python", ROOT / "client")
    with Service(tmp_path, write_task(tmp_path / "t"), {"type": "scripted", "commands": []}) as service:
        assert output_of(python, "-c", CALLER, service.output, cwd=tmp_path) == "(3, 10) [1.0, 1.0]\n"
