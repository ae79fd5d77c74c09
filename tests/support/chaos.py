"""A job whose containers, actors, Podman service and driver are killed at random, and what must hold afterwards."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
import pyarrow.parquet

from support.host import leftovers, processes_naming, remove_from_outside
from support.jobs import JobRun, scripted
from support.tasks import passes_if, write_task
from support.waiting import wait_for

TARGETS = ["container"] * 4 + ["actor"] * 3 + ["service"] + ["driver"] * 2
STEPS = 3


def victims(job, target):
    pid = job.process.pid
    if target == "container":
        return job.containers()
    if target == "service":
        return list(processes_naming(f"unix:///tmp/llenvs-ray-{pid}-"))
    with suppress(psutil.Error):
        actors = [child.pid for child in psutil.Process(pid).children(True) if child.name().startswith("ray::Worker")]
        return actors if target == "actor" else [pid]
    return []


def run_chaos(folder, kills, seed):
    rng = random.Random(seed)
    return kill_in_turn(folder, [*rng.sample(TARGETS, len(TARGETS)), *rng.choices(TARGETS, k=kills)][:kills], rng)


def kill_in_turn(folder, targets, rng, per_state=3, branch_seconds=0.2):
    """Kills each target in a running job. Returns the number of kills by target, and the job's rollouts.

    The job gets more trajectories whenever it ends too early. Slow branches keep it running at little cost in CPU.
    """
    done, drivers, trajectories, kept = Counter(), [], max(len(targets) // 3, 2), {}
    commands = [f"sleep .1; date +%N | tee -a /log{step}" for step in range(STEPS)]
    branch = {
        "rollouts_per_state": per_state,
        "policy": scripted(f"sleep {branch_seconds}; cat /log* 2>/dev/null | xargs echo log"),
    }
    task = write_task(folder / "t", passes_if("[ -e /log0 ]"))
    job = JobRun(folder, task, scripted(*commands), branch=branch, cluster={"max_containers": 4})

    def start():
        drivers.append(job.start(f"collect.trajectories_per_task={trajectories}").pid)

    start()
    while targets:
        wait_for(lambda: job.containers() or job.process.poll() is not None)
        time.sleep(rng.uniform(0, 1.5))
        if job.process.poll() is not None:
            assert "Dataset:" in (text := job.finish(job.process.returncode)), text
            trajectories += 2
            start()
        elif found := victims(job, targets[0]):
            done[target := targets.pop(0)] += 1
            if target == "container":
                remove_from_outside(rng.choice(found))
            else:
                with suppress(ProcessLookupError):
                    os.kill(rng.choice(found), signal.SIGKILL)
            if target == "driver":
                job.process.communicate()
                kept |= {row["rollout_id"]: row for row in job.table("rollouts")}
                start()
    job.process.wait(600)
    assert "Dataset:" in (text := job.finish(job.process.returncode)), text
    rows = job.table("rollouts")
    assert all(row in rows for row in kept.values())
    if any(row["error"] for row in rows):
        drivers.append(job.start(f"collect.trajectories_per_task={trajectories}", "--retry-errors").pid)
        job.finish()
    check(job, trajectories, per_state)
    wait_for(lambda: not any(map(leftovers, drivers)), 60)
    return done, rows


def check(job, trajectories, per_state):
    assert all(pyarrow.parquet.read_table(file).schema for file in job.output.rglob("*.parquet"))
    rows, states, steps = (job.table(name) for name in ("rollouts", "states", "steps"))
    assert len({row["rollout_id"] for row in rows}) == len(rows) == trajectories * (1 + (STEPS + 1) * per_state)
    assert len({(row["rollout_id"], row["step"]) for row in states}) == len(states) == trajectories * (STEPS + 1)
    seen = {(row["rollout_id"], row["step"]): row["observation"] for row in steps}
    assert len(seen) == len(steps) == trajectories * (STEPS + 1) * (1 + 2 * per_state)
    starts = {state["state_id"]: state for state in states}
    for row in rows:
        state = starts.get(row["state_id"])
        assert row["reward"] == (not state or state["step"] > 0), row
        if state and row["restore_faithful"] is not False:
            history = [seen[state["rollout_id"], step] for step in range(state["step"])]
            assert seen[row["rollout_id"], state["step"]].split() == ["log", *history], row
    assert [value["n"] + value["n_unfaithful"] for value in job.table("values")] == [per_state] * len(states)
    assert sum(row["restore_faithful"] is False for row in rows) <= STEPS * per_state  # A kill may spoil one save.
    assert not list(job.output.glob(".staging/*"))
