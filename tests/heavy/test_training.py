"""TRL trains through the service, and the adapters fit their trainers' real classes. None of them has the engine."""

import os
import subprocess
from collections import defaultdict
from statistics import fmean

import pytest
from support.model_server import unused_port
from support.paths import ROOT, TESTS
from support.service import Service
from support.tasks import passes_if, write_task

TOOLS = ROOT / ".tools"
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def run_python(environment, *arguments, cwd):
    if not (python := TOOLS / environment / "bin/python").exists():
        pytest.skip("needs the trainers that `make test-all` installs")
    subprocess.run([python, *arguments], env=os.environ | QUIET, cwd=cwd, check=True)


def test_the_example_raises_the_pass_rate(tmp_path):
    script = ROOT / "examples/trl/train.py"
    assert len(script.read_text().splitlines()) < 60
    service, rewards = Service(tmp_path, [], {}), defaultdict(list)
    service.path = script.with_name("job.yaml")
    service.serve(f"output={service.output}")
    try:
        run_python("model", script, service.output, cwd=tmp_path)
    finally:
        service.stop()
    for row in service.table("rollouts"):
        rewards[int(row["revision"].partition("/step-")[2]) // 5].append(row["reward"])
    assert fmean(rewards[0]) < 0.2 and fmean(rewards[max(rewards)]) > 0.6


@pytest.mark.parametrize(("trainer", "environment"), [("verl", "verl"), ("skyrl", "skyrl"), ("trl", "model")])
def test_an_adapter_trains_on_the_sampled_ids_alone_and_masks_a_rollout_without_a_reward(
    tmp_path, trainer, environment
):
    tasks = [
        write_task(tmp_path / "t", passes_if("[ -e /good ]")),
        write_task(tmp_path / "unbuildable", dockerfile="RUN false"),
    ]
    two_processes = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={unused_port()}",
    ]
    with Service(
        tmp_path, tasks, {"type": "caller"}, {"tool_mode": trainer == "trl"}, cluster={"max_containers": 1}
    ) as service:
        arguments = [TESTS / "support/adapter_checks.py", trainer, service.output]
        run_python(environment, *two_processes * (trainer == "trl"), *arguments, cwd=tmp_path)
    played = [row for row in service.table("rollouts", status="ok") if row["policy_id"].startswith("caller")]
    ((revision, reward),) = {(row["revision"], row["reward"]) for row in played}
    assert revision.endswith("/step-0" if trainer == "trl" else "/step-3") and reward == 1
