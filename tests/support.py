"""Builders of tasks and jobs, and readers of what a job leaves."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pyarrow.dataset
from shared_servers import SharedServers

from llenvs_ray import Action, ToolCall

BASE = "localhost/llenvs-ray-base"
CLI = str(Path(sys.executable).with_name("llenvs-ray"))
EXAMPLES = Path(__file__).parent.parent / "configs" / "tasks"
STARTER = Path(__file__).parent.parent / "llenvs_ray" / "example"
MODES = ["independent_exec", "tmux_session"]
IS_ROOT = os.geteuid() == 0
PASS = "echo 1 >/logs/verifier/reward.txt"
# A mirror's package lists can be older than apt likes.
APT = """RUN echo 'Acquire::Check-Valid-Until "false"; Acquire::Check-Date "false";' >/etc/apt/apt.conf.d/99dates"""
SILENT = "[Command completed successfully with no output]"
SERVERS = SharedServers()


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def write_task(folder, test=PASS, *, dockerfile=None, solution=None, environment="", toml="", files=None):
    """A task with no network, on the base image or on `dockerfile`'s additions to it."""
    image = "" if dockerfile is not None else f'docker_image = "{BASE}"'
    content = {
        "task.toml": f'{toml}\n[environment]\nnetwork_mode = "no-network"\n{image}\n{environment}\n',
        "instruction.md": "Do the task.\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
    }
    if dockerfile is not None:
        content["environment/Dockerfile"] = f"FROM {BASE}\n{dockerfile}\n"
    if solution is not None:
        content["solution/solve.sh"] = f"#!/bin/bash\n{solution}\n"
    return write_files(folder, content | (files or {}))


def passes_if(condition):
    return f"if {condition}; then reward=1; else reward=0; fi\necho $reward >/logs/verifier/reward.txt"


def scripted(*commands, **settings):
    return {"type": "scripted", "commands": list(commands), **settings}


def calls(*wanted):
    """An action of tool calls, each given as its name and its arguments."""
    return Action(tool_calls=tuple(ToolCall(f"c{n}", name, arguments) for n, (name, arguments) in enumerate(wanted)))


def tool(name, **arguments):
    return calls((name, arguments))


class Player:
    """Steps an environment, and remembers the newest state."""

    def __init__(self, env, state=None):
        self.env = env
        self.state, self.info = (state, state.metadata.info) if state else env.reset()

    def step(self, action):
        self.result = self.env.step(self.state, action if isinstance(action, Action) else Action(text=action))
        self.state = self.result.next_state
        return self.result

    def __call__(self, text):
        return self.step(text).next_state.observation.state.text

    @property
    def exit_code(self):
        return self.result.info["exit_code"]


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
    """The demo job, with fewer rollouts."""
    job = JobRun(folder, [], {})
    job.path = EXAMPLES.parent / "demo.yaml"
    overrides = f"output={job.output}", f"environment.params.environment_type={runtime}", "branch.rollouts_per_state=1"
    job.run(*overrides, expect=0 if IS_ROOT else 1)  # The states of one task need exact snapshots.
    assert [row["reward"] for row in job.table("rollouts", kind="collect")] == [1] * 5
    branches = job.table("rollouts", kind="branch")
    assert len(branches) == len(job.table("states")) > 20 and {row["reward"] for row in branches} >= {0, 1}
    assert sum(row["restore_method"] == "snapshot_fs" and row["restore_faithful"] for row in branches) > 15
    assert job.leftovers() == []
    return job


def own_store(folder):
    """Variables that give Podman an empty store."""
    settings = f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/graph"\nrunroot = "{folder}/run"\n'
    return {"CONTAINERS_STORAGE_CONF": str(write_files(folder, {"storage.conf": settings}) / "storage.conf")}


def podman(*arguments):
    done = subprocess.run(["podman", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def containers(pid, *flags):
    """Podman's, and those of runc that have a process."""
    names = podman("ps", *flags, f"--filter=name=^llenvs-ray-{pid}-", "--format={{.Names}}").split()
    return names + list(first_processes(pid))


def first_processes(pid):
    """Of the containers that runc started for this process, by their names."""
    found = {}
    for file in Path("/tmp").glob(f"llenvs-ray-{pid}-*/runc/*/state.json"):
        with suppress(OSError):
            state = json.loads(file.read_bytes())
            fields = Path(f"/proc/{state['init_process_pid']}/stat").read_text().rpartition(")")[2].split()
            if fields[0] != "Z" and int(fields[19]) == state["init_process_start"]:
                found[state["id"]] = state["init_process_pid"]
    return found


def remove_from_outside(name):
    if roots := [folder.parent for folder in Path("/tmp").glob(f"llenvs-ray-*/runc/{name}")]:
        command = ["runc", f"--root={roots[0]}", "delete", "--force", name]
        subprocess.run(command if IS_ROOT else ["podman", "unshare", *command], capture_output=True)
    else:
        subprocess.run(["podman", "rm", "--force", "--time=0", name], capture_output=True)


def processes_naming(text):
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            command = path.read_bytes().replace(b"\0", b" ").decode(errors="replace")
        except OSError:
            continue
        if text in command:
            found[int(path.parent.name)] = command
    return found


def leftovers(pid):
    """Every container, cgroup, mount, process and folder that carries the name of this process's sessions."""
    mark = f"llenvs-ray-{pid}-"
    mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if mark in line]
    parents = {"/tmp", "/var/tmp", os.environ.get("TMPDIR", "/tmp")}
    folders = [path for parent in parents for path in Path(parent).glob(f"{mark}*")]
    volumes = [name for name in podman("volume", "ls", "--quiet").split() if mark in name]
    cgroups = [path for depth in ("", "*/") for path in Path("/sys/fs/cgroup").glob(f"{depth}libpod_parent/*{mark}*")]
    return [*containers(pid, "--all"), *cgroups, *volumes, *mounts, *processes_naming(mark).values(), *folders]


def wait_for(condition, timeout=120):
    """A costly condition is tried less often, so that it leaves the CPU to what it waits for."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(min(0.05 + 4 * (time.monotonic() - began), 0.5))
