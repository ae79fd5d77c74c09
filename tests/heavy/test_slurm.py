"""The script of `llenvs-ray slurm` runs a job under a real Slurm."""

import re
import shlex
import subprocess
import sys

import psutil
import pytest
from support.files import write_files
from support.host import processes_naming
from support.jobs import JobRun, cli, scripted
from support.paths import ROOT, TESTS
from support.service import Service
from support.slurm_cluster import ADDRESS, Slurm
from support.tasks import passes_if, write_task
from support.waiting import wait_for

SERVER = """
import sys, time
sys.path.insert(0, sys.argv[1])
from support.model_server import ModelServer, steps_taken
time.sleep(2)
server = ModelServer(8000, host="")
server.respond = lambda request: "SUBMIT" if steps_taken(request) else "sleep 4; touch /done"
time.sleep(900)
"""
SITE = "export SLURM_EXPORT_ENV=NONE XDG_RUNTIME_DIR=/run/user/x ROCR_VISIBLE_DEVICES=0 http_proxy=http://127.0.0.1:9"


@pytest.mark.root
def test_a_job_on_two_nodes_is_signalled_requeues_and_finishes(tmp_path, tmp_path_factory):
    (folder := tmp_path / "it's $HOME; a #folder").mkdir()
    server = shlex.join([sys.executable, "-c", SERVER, str(TESTS)])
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
    assert sorted(re.findall(r"(n\d): restore +files by snapshot_fs", text)) == ["n1", "n1", "n2", "n2"]
    assert max(map(int, re.findall(r"(\d+) running", text))) <= 8
    assert sorted(path.name for path in folder.iterdir()) == ["job.yaml", "out"]
    assert not processes_naming(f"gcs-address={ADDRESS}") and not processes_naming("server = ModelServer(8000")


CALLER = """import sys, llenvs_ray_client
client, sleeper = llenvs_ray_client.Client.from_folder(sys.argv[1]), {"type": "scripted", "commands": ["sleep 3"]}
(parent,) = client.rollouts(task="t")
assert {each.reward for each in client.rollouts(state_id=parent.state_ids[1], n=32, policy=sleeper)} == {1}"""


@pytest.mark.root
@pytest.mark.parametrize("nodes", [{"n1", "n2"}, {"n1"}], ids=["both", "one_left_out"])
def test_the_service_runs_on_the_nodes_that_pass_their_check(tmp_path, tmp_path_factory, nodes):
    unfit = "import os\nif os.environ.get('SLURMD_NODENAME') == 'n2': os.environ['LLENVS_RAY_SCRATCH'] = '/proc/none'"
    site = write_files(tmp_path / "site", {"sitecustomize.py": "" if "n2" in nodes else unfit})
    settings = {"options": [f"--chdir={tmp_path}"], "setup": [f"export PYTHONPATH={site}"]}
    job = Service(tmp_path, write_task(tmp_path / "t", passes_if("[ -e /a ]")), scripted("touch /a"), slurm=settings)
    with Slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        options = ("--nodes=2", "--cpus=2", "--time=30", "--submit", "--serve")
        cli("slurm", job.path, *options, prefix=slurm.within, env=slurm.env)
        assert wait_for(lambda: job.address, 240)["url"].startswith(f"http://{ADDRESS}:")
        subprocess.run([*slurm.within, sys.executable, "-c", CALLER, job.output], cwd=ROOT / "client", check=True)
        slurm("scancel", "--batch", "--signal=USR1", "1")
        wait_for(lambda: "Restarts=1" in slurm("scontrol", "show", "job", "1"))
    assert {row["node"] for row in job.table("rollouts")} == nodes and len(job.table("rollouts")) == 33
    assert ("n2 is left out" in (tmp_path / "out-1.log").read_text()) == ("n2" not in nodes)
