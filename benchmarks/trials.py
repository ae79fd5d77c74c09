"""Compares oracle trials of a trivial task with `harbor run` on Podman. Both build the image and give it a network."""

import json
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

import pyarrow.dataset
from support.files import write_files
from support.tasks import passes_if

from benchmarks.common import IMAGE, Result, run_job, seconds
from benchmarks.workload import CONTAINERS
from llenvs_ray.runtimes.programs import ulimits

TRIALS = 20
OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_OFFLINE_MODE": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def measure(folder: Path) -> Iterator[Result]:
    task = write_task(folder / "plain")
    engine_time, harbor_time = seconds(engine, task, folder), seconds(harbor, task)
    # Harbor waits ten seconds for each container to stop. A task can avoid that with STOPSIGNAL, so time that too.
    fast_stop_time = seconds(harbor, write_task(folder / "spared", "STOPSIGNAL SIGKILL"))
    detail = f"{engine_time:.1f} and {harbor_time:.1f} s; "
    detail += f"Harbor with STOPSIGNAL SIGKILL: {fast_stop_time:.1f} s ({fast_stop_time / engine_time:.1f}x)"
    yield Result("Oracle trials against harbor run", detail, harbor_time / engine_time, 15)


def write_task(folder: Path, instruction: str = "") -> Path:
    files = {
        "task.toml": "[environment]\n",
        "instruction.md": "Make /done.\n",
        "environment/Dockerfile": f"FROM {IMAGE}\nLABEL benchmark={uuid.uuid4().hex}\n{instruction}\n",
        "solution/solve.sh": "#!/bin/bash\ntouch /done\n",
        "tests/test.sh": f"#!/bin/bash\n{passes_if('[ -e /done ]')}\n",
    }
    return write_files(folder / "task", files)


def engine(task: Path, folder: Path) -> None:
    job = {
        "output": "out",
        "environment": {"params": {"dataset_path": str(task)}},
        "policy": {"type": "oracle"},
        "collect": {"trajectories_per_task": TRIALS},
        "cluster": {"max_containers": CONTAINERS},
    }
    run_job(job, folder)
    assert pyarrow.dataset.dataset(folder / "out/rollouts").to_table()["reward"].to_pylist() == [1] * TRIALS


def harbor(task: Path) -> None:
    folder, programs = task.parent, Path(sys.executable).parent
    limits = [f"{name}={value}:{value}" for name, value in ulimits().items()]
    (folder / "containers.conf").write_text(f'[containers]\ndefault_ulimits = {limits}\n[engine]\nruntime = "runc"\n')
    variables = {"CONTAINERS_CONF": f"{folder}/containers.conf", "PATH": f"{programs}:{os.environ['PATH']}"}
    options = ["-p", task, "-a", "oracle", "--env", "podman", "-k", str(TRIALS), "-n", str(CONTAINERS), "-o", "jobs"]
    env = os.environ | OFFLINE | variables
    subprocess.run([programs / "harbor", "run", *options], env=env, cwd=folder, check=True, capture_output=True)
    results = [json.loads(path.read_bytes()) for path in folder.glob("jobs/*/*/result.json")]
    assert [result["verifier_result"]["rewards"]["reward"] for result in results] == [1] * TRIALS
