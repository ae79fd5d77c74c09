"""`llenvs-ray slurm` writes a valid batch script, or names what is wrong with the request."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import command
from support.jobs import JobRun, scripted
from support.paths import EXAMPLES
from typer.testing import CliRunner

from llenvs_ray.cli.app import app
from llenvs_ray.cli.slurm import script_for
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.jobfile import load_job


@pytest.mark.parametrize("name", ["nersc-podman-hpc", "apptainer"])
def test_the_examples_give_scripts_that_shellcheck_passes(name):
    script = command("slurm", EXAMPLES.parent / f"slurm-{name}.yaml", "--nodes=4", "--time=2:00:00")
    assert "#SBATCH --nodes=4\n#SBATCH --time=2:00:00\n" in script and "#SBATCH --exclusive" in script
    shellcheck = [Path(sys.executable).with_name("shellcheck"), "--severity=warning", "-"]
    assert subprocess.run(shellcheck, input=script, text=True, capture_output=True).stdout == ""


@pytest.mark.parametrize(
    ("override", "time", "cause"),
    [
        ('slurm.options=["--comment=a\\nrm -rf x"]', "30", "on one line"),
        ("slurm.options=[--nodes=9]", "30", "sets itself"),
        ("slurm.options=[--gpus=8]", "30", "Use --gpus-per-node"),
        ("slurm.model_server=serve", "30", "no policy has a `base_url`"),
        ("seed=1", "2:59", "no time to work"),
        ("seed=1", "1h", "as sbatch takes it"),
        ("seed=1", "30\n", "as sbatch takes it"),
    ],
)
def test_a_bad_request_is_named(tmp_path, override, time, cause):
    path = JobRun(tmp_path, "tasks", scripted()).path
    with pytest.raises(JobError, match=cause):
        script_for(load_job(path, [override]), path, [override], 2, time, None)


@pytest.mark.parametrize(("host", "warns"), [("localhost", True), ("gpu-node", False)])
def test_a_model_that_other_nodes_cannot_reach_gets_a_warning(tmp_path, host, warns):
    path = JobRun(tmp_path, "tasks", {"type": "openai", "model": "m", "base_url": f"http://{host}:8000/v1"}).path
    done = CliRunner().invoke(app, ["slurm", str(path), "--nodes=2", "--time=30"])
    assert done.stdout.startswith("#!/bin/bash") and ("slurm.model_server" in done.stderr) is warns
