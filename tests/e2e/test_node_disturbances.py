"""A rollout that its node disturbed is played again, and the one that caused it is scored."""

import ctypes
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
from support.host import first_processes
from support.jobs import JobRun
from support.player import SILENT
from support.tasks import passes_if, write_task
from support.waiting import wait_for

from llenvs_ray.core.suspension import suspended_since, suspended_so_far
from llenvs_ray.runtimes.procfs import cgroup_of

SOLVED = passes_if("[ -s /answer ]")
TWO_ENVIRONMENTS = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from llenvs_ray import Action, HarborAdapter, LlenvsError

def finish(env, *commands):
    try:
        for command in (*commands, "SUBMIT"):
            result = env.step(env.state, Action(text=command))
        return result.info["reward"]
    except LlenvsError as error:
        return error.code

def opened(task):
    env = HarborAdapter().get_environment(dataset_path=task)
    env.reset()
    return env
"""


def in_python(script, *arguments, env=None, prefix=()):
    """The script's output, as JSON. It runs in a process of its own, which can be limited or stopped."""
    command = [*prefix, sys.executable, "-c", TWO_ENVIRONMENTS + script, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextmanager
def own_scratch(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m,nr_inodes=4000", "none", folder], check=True)
    try:
        yield {"LLENVS_RAY_SCRATCH": str(folder)}
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def host_root(job, marker):
    """The root of the job's container in which that file exists."""
    roots = (Path(f"/proc/{pid}/root") for pid in first_processes(job.process.pid).values())
    return next((root for root in roots if os.path.exists(root / marker)), None)


@pytest.mark.root
def test_the_bystander_of_a_passing_shortage_is_played_again_and_its_cause_is_scored(tmp_path):
    """Each waits until the test removes its marker. The bystander's write fails in its first play."""
    waits = "touch /{0}; while [ -e /{0} ]; do sleep .05; done"
    solutions = {
        "filler": f"{waits.format('early')}; cat /dev/zero >/big; {waits.format('full')}; rm /big; echo 1 >/answer",
        "bystander": f"{waits.format('before')}; echo 1 >/answer; {waits.format('after')}",
    }
    tasks = [write_task(tmp_path / name, SOLVED, solution=solution) for name, solution in solutions.items()]
    with own_scratch(tmp_path / "disk") as scratch:
        job = JobRun(tmp_path / "disk", tasks, {"type": "oracle"}, cluster={"max_containers": 2})
        job.start(env=scratch)
        wait_for(lambda: host_root(job, "before"))
        for marker in ("early", "before", "full", "after", "before", "after"):
            if marker == "before":
                wait_for(lambda: host_root(job, "full") or job.table("rollouts"))
            if marker == "full":
                wait_for(lambda: host_root(job, "after"))
                time.sleep(2.5)  # The driver would write its status to the full disk within this time.
            (wait_for(partial(host_root, job, marker)) / marker).unlink()
        job.finish()
        found = {row["task_name"]: (row["reward"], row["attempts"]) for row in job.table("rollouts")}
        assert found == {"filler": (1, 1), "bystander": (1, 2)}
        (bystander,) = job.table("rollouts", task_name="bystander")
        assert [row["observation"] for row in job.table("steps", rollout_id=bystander["rollout_id"])] == [SILENT, ""]


@pytest.mark.root
def test_a_step_raises_after_a_shortage_unless_it_was_the_cause(tmp_path):
    fillers = [
        "mkdir /many; cd /many; seq 9999 | xargs touch 2>/dev/null; sleep 1; rm -r /many",
        "exec 3>/big; rm /big; cat /dev/zero >&3; sleep 1",
    ]
    script = """
results = []
for filler in sys.argv[2:]:
    with opened(sys.argv[1]) as cause, opened(sys.argv[1]) as bystander:
        results.append([finish(cause, filler, "echo 1 >/answer"), finish(bystander, "echo 1 >/answer")])
print(json.dumps(results))
"""
    with own_scratch(tmp_path / "disk") as scratch:
        assert in_python(script, write_task(tmp_path / "t", SOLVED), *fillers, env=scratch) == [[1, "disk_full"]] * 2


@contextmanager
def small_node():
    """A command prefix under which a program and its containers have 600 MB together."""
    top = Path("/sys/fs/cgroup/memory")
    if not top.is_dir():
        pytest.skip("needs the memory controller of cgroups v1")
    (cgroup := cgroup_of(os.getpid(), "memory") / f"llenvs-test-{os.getpid()}").mkdir()
    try:
        (cgroup / "memory.limit_in_bytes").write_text("600M")
        (cgroup / "memory.swappiness").write_text("0")
        inside = f'umount {top} && mount -t cgroup -o memory cgroup {top} && exec "$@"'
        enter = (
            f'echo $$ >{cgroup}/cgroup.procs && exec unshare --cgroup --mount --propagation=slave sh -c "$0" sh "$@"'
        )
        yield ["sh", "-c", enter, inside]
    finally:
        wait_for(lambda: not subprocess.run(["find", cgroup, "-depth", "-type", "d", "-delete"]).returncode)


@pytest.mark.root
def test_a_process_that_the_nodes_oom_killer_takes_is_no_reward_unless_it_took_the_memory(tmp_path):
    script = """
with opened(sys.argv[1]) as hog, opened(sys.argv[1]) as bystander, opened(sys.argv[2]) as limited:
    bystander.step(bystander.state, Action(text="(echo 1000 >/proc/self/oom_score_adj; exec sleep 999) &"))
    hogging = "tail /dev/zero; [ $? = 137 ] && echo 1 >/answer"
    print(json.dumps([finish(limited, hogging), finish(hog, hogging), finish(bystander, "echo 1 >/answer")]))
"""
    tasks = write_task(tmp_path / "t", SOLVED), write_task(tmp_path / "small", SOLVED, environment="memory_mb = 50")
    with small_node() as prefix:
        assert in_python(script, *tasks, prefix=prefix) == [1, 1, "out_of_memory"]


SUSPEND = """
import os, subprocess
def suspend():
    subprocess.run(["sh", "-c", f"kill -STOP {os.getpid()}; sleep 3; kill -CONT {os.getpid()}"])
"""


def test_a_rollout_whose_actor_was_suspended_is_played_again_and_saves_no_state_of_that_step(tmp_path):
    (tmp_path / "sleeper.py").write_text(f"""{SUSPEND}
class Sleeper:
    def act(self, state):
        if not os.path.exists("{tmp_path}/slept"):
            open("{tmp_path}/slept", "w").close()
            suspend()
            return "echo late"
        return "SUBMIT" if state.metadata.step else "echo 1 >/answer"
""")
    job = JobRun(tmp_path, write_task(tmp_path / "t", SOLVED), {"type": "python", "import_path": "sleeper:Sleeper"})
    job.run(env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})
    assert [(row["reward"], row["attempts"]) for row in job.table("rollouts")] == [(1, 2)]
    assert [row["action"] for row in job.table("steps")] == ["echo 1 >/answer", "SUBMIT"]


def test_a_step_raises_if_it_was_suspended_but_not_after_a_pause_between_steps(tmp_path):
    script = """
with opened(sys.argv[1]) as paused, opened(sys.argv[1]) as stepping, ThreadPoolExecutor() as pool:
    ending = pool.submit(finish, stepping, "sleep 3", "echo 1 >/answer")
    time.sleep(1)
    suspend()
    print(json.dumps([ending.result(), finish(paused, "echo 1 >/answer")]))
"""
    suspended, paused = in_python(f"import time{SUSPEND}{script}", write_task(tmp_path / "t", SOLVED))
    assert (suspended, paused) == ("suspended", 1)


async def test_a_process_that_holds_the_interpreters_lock_is_not_suspended():
    checkpoint = suspended_so_far()
    ctypes.PyDLL(None).sleep(3)
    assert await suspended_since(checkpoint) == 0
