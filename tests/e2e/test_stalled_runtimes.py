"""A program that stalls is given up, and neither it nor a frozen container holds up a stop or a later run."""

import os
import signal
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest
from support.host import first_processes, has_ended, leftovers, processes_naming
from support.jobs import JobRun, scripted
from support.restore_lab import Lab, do
from support.tasks import write_task
from support.waiting import stalled_pid, wait_for

from llenvs_ray.core.errors import ContainerLostError, StartError
from llenvs_ray.core.params import HarborSnapshotOptions
from llenvs_ray.runtimes.programs import ENV, which
from llenvs_ray.runtimes.registry import open_runtime

# While the file `stall` names an action, this runc stalls in it: before it starts, or inside CRIU's dump.
RUNC = """#!/bin/bash
cd {folder}; read -r action where <stall
if [[ " $* " == *" $action "* && $where == inside ]]; then
    export CRIU_CONFIG_FILE={folder}/criu.conf
elif [[ " $* " == *" $action "* ]]; then
    [[ $action == checkpoint ]] && echo FROZEN >/sys/fs/cgroup/freezer/libpod_parent/libpod-${{@: -1}}/freezer.state
    [[ $action == run ]] && {runc} "$@"
    sh -c 'echo $$ >stalled; exec sleep 999'
fi
exec {runc} "$@"
"""
ACTION = '#!/bin/sh\n[ "$CRTOOLS_SCRIPT_ACTION" != post-dump ] || exec sleep 999\n'


@pytest.fixture
def stall(tmp_path):
    """A folder that holds the stalling runc, and the files by which it is steered."""
    (folder := tmp_path / "bin").mkdir()
    for name, text in {
        "runc": RUNC.format(folder=folder, runc=which("runc")),
        "action": ACTION,
        "criu.conf": f"action-script {folder}/action\n",
        "stall": "nothing\n",
    }.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


@pytest.mark.root
async def test_stalled_dumps_and_starts_are_given_up(stall, tmp_path):
    variables = {"PATH": f"{stall}:{ENV['PATH']}", "LLENVS_RAY_STALL_SECONDS": "5"}
    with patch.dict(ENV, variables), open_runtime() as runtime:
        live = await (lab := Lab(runtime, tmp_path)).start()
        await do(live, "sleep 999 &")

        (stall / "stall").write_text("checkpoint\n")
        way = (await lab.save(live, "auto"))[0].restore
        assert not way.faithful and "stalled for 5 s" in way.reason and has_ended(stalled_pid(stall))
        (stall / "stall").write_text("nothing\n")
        await do(await lab.copy(live, "snapshot_exact"), "pgrep sleep")

        (stall / "stall").write_text("checkpoint inside\n")
        with pytest.raises(ContainerLostError):  # CRIU was killed with its network lock and its code still in there.
            await lab.save(live, "auto")

        (stall / "stall").write_text("run\n")
        running = set(first_processes(os.getpid()))
        with pytest.raises(StartError, match="stalled"):
            await lab.start()
        assert set(first_processes(os.getpid())) <= running
        daemon = psutil.Process(max(processes_naming(f"daemon serve {runtime.session}")))
        wait_for(lambda: sum(has_ended(child.pid) for child in daemon.children()) == 1)  # The lost container's first.
    assert [each for each in leftovers(os.getpid()) if runtime.session in str(each)] == []


@pytest.mark.root
def test_a_stalled_dump_holds_up_neither_a_stop_nor_the_run_after_a_kill(stall, tmp_path):
    """The deadline is far longer than this test may take."""
    variables = {"PATH": f"{stall}:{os.environ['PATH']}", "LLENVS_RAY_STALL_SECONDS": "9999"}
    job = JobRun(
        tmp_path, write_task(tmp_path / "t"), scripted("sleep 999 &", "true"), branch={"rollouts_per_state": 1}
    )
    (stall / "stall").write_text("checkpoint\n")
    job.start(env=variables)
    pid = stalled_pid(stall)
    job.process.terminate()
    assert "Stopped" in job.finish(expect=130) and has_ended(pid) and job.leftovers() == []

    (stall / "stalled").unlink()
    killed = job.start(env=variables).pid
    pid = stalled_pid(stall)
    for process in (*processes_naming(f"daemon serve llenvs-ray-{killed}-"), killed):
        os.kill(process, signal.SIGKILL)
    job.finish(expect=-signal.SIGKILL)
    with open_runtime():
        assert has_ended(pid) and leftovers(killed) == []


@pytest.mark.root
async def test_a_dump_is_restored_by_its_own_settings_and_not_by_a_sites(tmp_path):
    """Both the site's settings and the restoring job ask for connections to be closed."""
    (tmp_path / "site.conf").write_text("tcp-close\n")
    with patch.dict(ENV, CRIU_CONFIG_FILE=str(tmp_path / "site.conf")), open_runtime() as runtime:
        live = await (lab := Lab(runtime, tmp_path)).start()
        program = (
            "import socket, time; s = socket.create_server(('', 7)); c = socket.create_connection(('127.0.0.1', 7))"
        )
        count = "grep -c ' 01 ' /proc/net/tcp"
        await do(live, f'python3 -c "{program}; a = s.accept(); time.sleep(999)" & until {count}; do sleep .1; done')
        saved = await lab.save(live, "auto")
        closing = lab.prepared.params.model_copy(update={"snapshot_options": HarborSnapshotOptions(tcp_close=True)})
        lab.prepared = replace(lab.prepared, params=closing)
        copy, way = await lab.restore(saved)
        assert (way.method, way.faithful, await do(copy, count)) == ("snapshot_exact", True, "2")
