"""`llenvs-ray slurm`, and its script under a real Slurm."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from slurm_cluster import ADDRESS, Slurm
from support import EXAMPLES, JobRun, cli, passes_if, processes_naming, scripted, wait_for, write_task

from llenvs_ray.cli.slurm import script_for
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.jobfile import load_job

SERVER = """
import sys, time
sys.path.insert(0, sys.argv[1])
from model_server import ModelServer, steps_taken
time.sleep(2)
server = ModelServer(8000, host="")
server.respond = lambda request: "SUBMIT" if steps_taken(request) else "sleep 1; touch /done"
time.sleep(900)
"""
SITE = "export SLURM_EXPORT_ENV=NONE XDG_RUNTIME_DIR=/run/user/x ROCR_VISIBLE_DEVICES=0 http_proxy=http://127.0.0.1:9"


@pytest.mark.root
@pytest.mark.heavy
def test_a_job_on_two_nodes_is_signalled_requeues_and_finishes(tmp_path, tmp_path_factory):
    (folder := tmp_path / "it's $HOME; a #folder").mkdir()
    server = shlex.join([sys.executable, "-c", SERVER, str(Path(__file__).parents[1])])
    job = JobRun(
        folder,
        write_task(tmp_path / "t", passes_if("[ -e /done ]")),
        {"type": "openai", "model": "m", "base_url": "http://localhost:8000/v1", "max_outage_sec": 1},
        collect={"trajectories_per_task": 2},
        branch={"rollouts_per_state": 15},
        slurm={"model_server": server, "options": [f"--chdir={tmp_path}", "--comment=two words"], "setup": [SITE]},
    )
    log = tmp_path / "out-1.log"
    with Slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        options = ("--nodes=2", "--cpus=2", "--time=30", "--submit")
        assert cli("slurm", job.path, *options, prefix=slurm.within, env=slurm.env).stdout == "Submitted batch job 1\n"

        def is_over():
            return not slurm("squeue", "--noheader")

        wait_for(lambda: is_over() or {row["node"] for row in job.table("rollouts")} == {"n1", "n2"})
        seen = [psutil.Process(pid).environ() for pid in processes_naming(f"llenvs_ray node {folder}")]
        (second,) = (variables for variables in seen if variables["SLURMD_NODENAME"] == "n2")
        assert "http_proxy" in second and not {"XDG_RUNTIME_DIR", "ROCR_VISIBLE_DEVICES"} & second.keys()
        slurm("scancel", "--batch", "--signal=USR1", "1")
        wait_for(lambda: is_over() or "Restarts=1" in slurm("scontrol", "show", "job", "1"))
        kept = job.table("rollouts")
        assert 0 < len(kept) < 62, log.read_text()
        wait_for(is_over, 240)
        ending = slurm("scontrol", "show", "job", "1")
    assert "JobState=COMPLETED" in ending and "Comment=two words" in ending, log.read_text()
    rows, text = job.table("rollouts"), log.read_text()
    assert all(row in rows for row in kept) and len({row["rollout_id"] for row in rows}) == len(rows) == 62
    assert {row["reward"] for row in rows} == {1} and f"Resuming: {len(kept)} rollouts" in text
    # Each node claims 64 CPUs, and the job has 2 of them.
    assert sorted(re.findall(rf"Node (n\d): 2 CPUs .* at {ADDRESS}:", text)) == ["n1", "n1", "n2", "n2"]
    assert max(map(int, re.findall(r"(\d+) running", text))) <= 8
    assert sorted(path.name for path in folder.iterdir()) == ["job.yaml", "out"]
    assert not processes_naming(f"gcs-address={ADDRESS}") and not processes_naming("server = ModelServer(8000")


@pytest.mark.parametrize("name", ["nersc-podman-hpc", "apptainer"])
def test_the_examples_give_scripts_that_shellcheck_passes(name):
    script = cli("slurm", EXAMPLES.parent / f"slurm-{name}.yaml", "--nodes=4", "--time=2:00:00").stdout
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
