"""A job that looks like real work: a virtual environment of 20,000 files, test runs, a server, and a slow model.

The model fixes a small service in 8 steps. Four of its states get 4 branches each, which play the rest of the task.
"""

import json
import os
import subprocess
import urllib.request
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.dataset

from benchmarks.common import Result, plain, plain_start, removing, run_job, seconds, write_task
from benchmarks.scripted_model import ScriptedModel

# Without a network, 500 generated packages of 19 modules stand in for installed ones. Half of the files are bytecode.
INSTALL = """python3 -m venv --without-pip /venv && /venv/bin/python - <<'END'
import compileall, pathlib, sysconfig
site = pathlib.Path(sysconfig.get_path("purelib"))
for package in range(500):
    (folder := site / f"package{package}").mkdir()
    (folder / "__init__.py").write_text("".join(f"from . import module{n}\\n" for n in range(19)))
    for module in range(19):
        text = f"Part {module} of package {package}. " * 20 * (1 + module)
        (folder / f"module{module}.py").write_text(f"'{text}'\\ndef scale(x):\\n    return x * {module}\\n")
compileall.compile_dir(site, quiet=1)
END"""
WRITE_SERVICE = """mkdir /app && cd /app && cat >service.py <<'END' && cat >test_service.py <<'END'
import http.server, package1
def price(count):
    return package1.module2.scale(count)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % price(int(self.path[1:])))
if __name__ == "__main__":
    http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
END
import importlib, service, unittest
class Prices(unittest.TestCase):
    def test_price(self):
        self.assertEqual(service.price(7), 21)
    def test_dependencies(self):
        for package in range(100):
            self.assertEqual(importlib.import_module(f"package{package}").module5.scale(2), 10)
END"""
RUN_TESTS = "cd /app && /venv/bin/python -m unittest"
ASK_SERVER = "curl -s --noproxy '*' 127.0.0.1:8000/7"
TRAJECTORY = [
    INSTALL,
    WRITE_SERVICE,
    f"{RUN_TESTS} || echo failed",
    "cat /app/service.py",
    "sed -i s/module2/module3/ /app/service.py",
    f"cd /app; setsid /venv/bin/python service.py </dev/null &>/app/log & until {ASK_SERVER}; do sleep .05; done",
    ASK_SERVER,
    RUN_TESTS,
]
VERIFIER = f'#!/bin/bash\n{RUN_TESTS} && [ "$({ASK_SERVER})" = 21 ]\necho $((! $?)) >/logs/verifier/reward.txt\n'
STATES, ROLLOUTS_PER_STATE, CONTAINERS = [2, 4, 6, 7], 4, 8
STARTS = STATES * ROLLOUTS_PER_STATE


def measure(folder: Path) -> Iterator[Result]:
    task = write_task(folder / "task")
    (task / "tests/test.sh").write_text(VERIFIER)
    with ScriptedModel(TRAJECTORY) as model:
        engine_seconds = seconds(engine, task, folder, model)
        rows = pyarrow.dataset.dataset(folder / "out/rollouts").to_table()
        assert rows["reward"].to_pylist() == [1.0] * (len(STARTS) + 1)
        baselines = {"replay": seconds(baseline, task, model, None)}
        if os.geteuid() == 0:
            baselines["checkpoint"] = seconds(baseline, task, model, folder)
    detail = ", ".join(f"baseline by {how} {took:.1f} s" for how, took in baselines.items())
    ratio = min(baselines.values()) / engine_seconds
    yield Result("A realistic job against plain Podman", f"engine {engine_seconds:.1f} s; {detail}", ratio, 2)


def engine(task: Path, folder: Path, model: ScriptedModel) -> None:
    job = {
        "output": "out",
        "environment": {"params": {"dataset_path": str(task), "text_exec_mode": "independent_exec"}},
        "policy": model.policy,
        "branch": {"states": STATES, "rollouts_per_state": ROLLOUTS_PER_STATE},
        "cluster": {"max_containers": CONTAINERS},
    }
    run_job(job, folder)


def baseline(task: Path, model: ScriptedModel, archives: Path | None) -> None:
    """Do the same work with plain Podman: one container per rollout, and one exec per command.

    States are restored by a replay, which asks no model, or with `archives` from full checkpoints in that folder.
    """

    def play(container: str, first_step: int, saves: bool) -> None:
        for step in range(first_step, len(TRAJECTORY) + 1):
            if saves and step in STATES:
                export = f"--export={archives}/{step}.tar"
                plain("container", "checkpoint", "--leave-running", "--compress=none", export, container)
            if (command := ask(model, step)) != "SUBMIT":
                plain("exec", container, "bash", "-c", command)
        plain("cp", str(task / "tests"), f"{container}:/tests")
        script = "mkdir -p /logs/verifier && bash /tests/test.sh && cat /logs/verifier/reward.txt"
        assert plain("exec", container, "bash", "-c", script) == "1"

    def branch(step: int) -> None:
        if archives:
            started = plain("container", "restore", f"--import={archives}/{step}.tar", f"--name=b{uuid.uuid4().hex}")
        with removing(started if archives else plain_start()) as container:
            if archives:  # Podman restores a container that has no network with `lo` down.
                pid = plain("inspect", "--format={{.State.Pid}}", container)
                subprocess.run(["nsenter", f"--target={pid}", "--net", "ip", "link", "set", "lo", "up"], check=True)
            for command in () if archives else TRAJECTORY[:step]:
                plain("exec", container, "bash", "-c", command)
            play(container, step, saves=False)

    with removing(plain_start()) as container:
        play(container, 0, saves=bool(archives))
    with ThreadPoolExecutor(CONTAINERS) as pool:
        list(pool.map(branch, STARTS))


def ask(model: ScriptedModel, step: int) -> str:
    body = json.dumps({"messages": [{"role": "assistant"}] * step}).encode()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(model.url, body, timeout=60) as response:
        reply: str = json.load(response)["choices"][0]["message"]["content"]
    return reply.removeprefix("```bash\n").removesuffix("\n```")
