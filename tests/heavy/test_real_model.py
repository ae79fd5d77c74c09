"""SmolLM2-135M-Instruct under `transformers serve`. It is too weak to solve a task, and real enough for the wire."""

import os
import subprocess

import pytest
from support.jobs import JobRun
from support.model_server import unused_port
from support.paths import ROOT
from support.tasks import write_task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVE = ROOT / ".tools/model/bin/transformers"


@pytest.fixture(scope="module")
def policy():
    """The server is still loading when the first job starts."""
    if not SERVE.exists():
        pytest.skip("needs the model server that `make test-all` installs")
    port, quiet = unused_port(), {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    options = ["--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32", "--max-model-len=2048"]
    with subprocess.Popen([SERVE, "serve", MODEL, *options], env=os.environ | quiet) as server:
        url = f"http://127.0.0.1:{port}/v1"
        yield {"type": "openai", "model": MODEL, "base_url": url, "max_tokens": 24, "max_outage_sec": 300}
        server.kill()


def test_a_real_model_collects_and_branches(tmp_path, policy):
    task = write_task(tmp_path / "t", files={"instruction.md": "List the files in /etc."})
    job = JobRun(tmp_path, task, policy, {"max_steps": 2}, branch={"rollouts_per_state": 2})
    job.run()
    assert [(value["step"], value["n"], value["value"]) for value in job.table("values")] == [(0, 2, 1), (1, 2, 1)]
    steps = job.table("steps")
    assert len(steps) == 8 and all(0 < step["completion_tokens"] <= 24 for step in steps)
    assert len({step["reply"] or step["action"] for step in steps}) > 1
    parent = job.table("rollouts", kind="collect")[0]["rollout_id"]
    for state in job.table("states"):
        ids = {parent, *(row["rollout_id"] for row in job.table("rollouts", state_id=state["state_id"]))}
        prompts = [
            step["prompt_tokens"] for step in steps if step["rollout_id"] in ids and step["step"] == state["step"]
        ]
        assert prompts == [prompts[0]] * 3


def test_a_real_overflow_before_the_first_action_is_no_sample_and_a_wrong_name_stops_the_job(tmp_path, policy):
    branch = {"states": [1], "rollouts_per_state": 1, "policy": policy}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), {"type": "scripted", "commands": ["seq 5000"]}, branch=branch)
    job.run(expect=1)
    (row,) = job.table("rollouts", kind="branch")
    assert (row["error"], row["reward"]) == ("never_acted", None)
    assert "Check `model`" in " ".join(
        job.run(f"output={tmp_path / 'wrong'}", "branch.policy.model=x", expect=2).split()
    )
