"""A state of which CRIU's dump is refused, so that its task moves to gVisor."""

from support.jobs import JobRun, cli, scripted
from support.tasks import passes_if, write_task

_HOLD = "import sqlite3, time; (d := sqlite3.connect('/db')).execute('create table t (a)'); open('/up', 'w')"
REFUSED = f'python3 -c "{_HOLD}; time.sleep(999)" &>/dev/null & until [ -e /up ]; do sleep .05; done'
"""Leaves a process that has an SQLite database open for writing."""
IS_GVISOR = "dmesg | grep -q gVisor"


def check_a_task_moves(folder, *overrides, **params):
    task = write_task(folder / "t", passes_if(f"pgrep -f 'sqlite[3]' && {IS_GVISOR}"))
    branch = {"states": [1], "rollouts_per_state": 4, "policy": scripted("sleep 1")}
    job = JobRun(folder, task, scripted(REFUSED), params, branch=branch)
    assert "Moved to gVisor: t" in job.run(*overrides)
    ((state_id, value),) = [(row["state_id"], row["value"]) for row in job.table("values")]
    assert value == 1
    cli("shell", job.output, state_id, typed=f"{IS_GVISOR} && exit 7\n", expect=7)
    assert job.leftovers() == []
    return job
