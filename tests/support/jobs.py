"""Runs jobs and other commands in a process of their own, as a user does."""

import json
import os
import subprocess
import time

import pyarrow.dataset

from support.host import (
    containers,
    leftovers,
)
from support.paths import CLI, EXAMPLES, ROOT, TESTS
from support.shared_servers import SharedServers

SERVERS = SharedServers()


NON_ASCII_JOB = """output: runs/a
environment:
  params:
    dataset_path: tâches
policy:
  type: scripted
  commands:
    - |
      echo один
      ls
"""


def scripted(*commands, **settings):
    return {"type": "scripted", "commands": list(commands), **settings}


class JobRun:
    """A job file, run through the real command line."""

    started = []
    has_own_ray = False
    """Whether a job starts an embedded Ray. The marker `own_ray` sets it, and a test can for a single job."""

    def __init__(self, folder, tasks, policy, params=None, **sections):
        self.output, self.path = folder / "out", folder / "job.yaml"
        paths = [str(task) for task in tasks] if isinstance(tasks, list) else str(tasks)
        environment = {"params": {"dataset_path": paths, **(params or {})}}
        self.path.write_text(json.dumps({"output": "out", "environment": environment, "policy": policy, **sections}))

    def start(self, *overrides, env=None, prefix=(), command="run"):
        forks, joining = SERVERS.forks, {}
        if forks and not self.has_own_ray:
            forks, joining = SERVERS.ray
            overrides = (f"cluster.address={joining['RAY_ADDRESS']}", *overrides)
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
        self.process = _start_cli([command, self.path, *overrides], forks, joining | (env or {}), prefix, **options)
        JobRun.started.append(self.process)
        return self.process

    def finish(self, expect=0):
        try:
            text, _ = self.process.communicate(timeout=600)
        finally:
            self.process.kill()
        assert self.process.returncode == expect, text
        assert "Traceback" not in text, text
        return text

    def run(self, *overrides, expect=0, **options):
        self.start(*overrides, **options)
        return self.finish(expect)

    def table(self, name, **where):
        if not (self.output / name).exists():
            return []
        rows = pyarrow.dataset.dataset(self.output / name).to_table().to_pylist()
        rows = [row for row in rows if all(row[key] == value for key, value in where.items())]
        return sorted(rows, key=lambda row: row.get("step", 0))

    def files(self):
        return {path: path.read_bytes() for path in self.output.rglob("*") if path.is_file()}

    def containers(self, *flags):
        return containers(self.process.pid, *flags)

    def most_containers(self, *flags):
        """Waits for the job to end, and returns the largest number of containers that it had at once."""
        counts = []
        while self.process.poll() is None:
            counts.append(len(self.containers(*flags)))
            time.sleep(0.2)
        return max(counts)

    def leftovers(self):
        return leftovers(self.process.pid)


def cli(*arguments, expect=0, typed="", env=None, prefix=()):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = _start_cli(arguments, SERVERS.forks, env or {}, prefix, **pipes)
    try:
        output = process.communicate(typed, timeout=600)
    finally:
        process.kill()
    done = subprocess.CompletedProcess(arguments, process.returncode, *output)
    assert expect in (None, done.returncode) and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def _start_cli(arguments, forks, env, prefix, **options):
    """With a prefix, such as `["env"]`, the program starts as it does for a user, and not from the fork server."""
    command, options = [CLI, *map(str, arguments)], {"env": os.environ | env, "text": True, **options}
    return forks.popen(command, **options) if forks and not prefix else subprocess.Popen([*prefix, *command], **options)


def demo(folder, runtime):
    """Runs the demo job on this runtime with one rollout for each state, and checks its dataset."""
    job = JobRun(folder, [], {})
    job.path = EXAMPLES.parent / "demo.yaml"
    overrides = f"output={job.output}", f"environment.params.environment_type={runtime}", "branch.rollouts_per_state=1"
    assert "gVisor" not in job.run(*overrides)
    assert [row["reward"] for row in job.table("rollouts", kind="collect")] == [1] * 5
    branches = job.table("rollouts", kind="branch")
    assert len(branches) == len(job.table("states")) > 20 and {row["reward"] for row in branches} >= {0, 1}
    assert sum(row["restore_method"] == "snapshot_fs" and row["restore_faithful"] for row in branches) > 15
    assert job.table("rollouts", restore_method="snapshot_exact") and job.leftovers() == []
    return job


IMPORTABLE = {"PYTHONPATH": os.pathsep.join([str(TESTS), str(ROOT)])}
"""Variables under which a job can import `support.own_agents`."""
