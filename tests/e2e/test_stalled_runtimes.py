"""A program that stalls is given up, and neither it nor a frozen container holds up a stop or a later run."""

import os
import signal
import subprocess
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest
from support.host import first_processes, has_ended, leftovers, processes_naming
from support.jobs import JobRun, scripted
from support.restore_lab import Lab, do
from support.tasks import write_task
from support.tools import tools_with_criu
from support.waiting import wait_for

from llenvs_ray.core.errors import ContainerLostError, StartError
from llenvs_ray.core.params import HarborSnapshotOptions
from llenvs_ray.runtimes.launchers.native.networks import SPARES
from llenvs_ray.runtimes.procfs import cgroup_of
from llenvs_ray.runtimes.programs import ENV
from llenvs_ray.runtimes.registry import open_runtime

# The file `stall` says where this CRIU stalls. For `inside`, it has seized the processes when it opens a FIFO.
CRIU = """[[ $* == *--leave-running* ]] && action=dump || action=restore
[[ $* =~ --work-dir=([^ ]*) ]]
case $(<{folder}/stall) in
$action) exec -a {folder}/stalled sleep 999 ;;
inside) mkfifo "${{BASH_REMATCH[1]}}/../dump/root/core-1.img" ;;
esac
exec "$criu" "$@"
"""


@pytest.fixture
def stalling(tmp_path):
    """The variables under which CRIU stalls."""
    (tmp_path / "stall").write_text("dump")
    return tools_with_criu(tmp_path, CRIU.format(folder=tmp_path))


def stalled(folder):
    return processes_naming(f"{folder}/stalled")


@pytest.mark.portable
async def test_stalled_dumps_and_restores_are_given_up(stalling, tmp_path):
    with patch.dict(ENV, stalling, LLENVS_RAY_STALL_SECONDS="3"), open_runtime() as runtime:
        live = await (lab := Lab(runtime, tmp_path)).start()
        await do(live, "sleep 999 &")
        way = (await lab.save(live, "auto"))[0].restore
        assert not way.faithful and "stalled for 3 s" in way.reason
        wait_for(lambda: not stalled(tmp_path), 10)

        (tmp_path / "stall").write_text("restore")
        _, way = await lab.restore(await lab.save(live, "auto"))
        assert not way.faithful and "restore stalled" in way.reason
        wait_for(lambda: not stalled(tmp_path), 10)

        (tmp_path / "stall").write_text("nothing")
        await do(await lab.copy(live, "snapshot_exact"), "pgrep sleep")

        (tmp_path / "stall").write_text("inside")
        await do(live, "touch /changed")
        with pytest.raises(ContainerLostError):  # CRIU was killed with its own code still in the processes.
            await lab.save(live, "auto")
    assert [each for each in leftovers(os.getpid()) if runtime.session in str(each)] == []


@pytest.mark.root
async def test_a_stalled_start_is_given_up(tmp_path):
    """strace holds up the container's first process as it changes its root directory."""
    with patch.dict(ENV, LLENVS_RAY_STALL_SECONDS="3"), open_runtime() as runtime:
        await (lab := Lab(runtime, tmp_path)).start()
        running, daemon = (
            first_processes(os.getpid()),
            psutil.Process(max(processes_naming(f"daemon serve {runtime.session}"))),
        )
        (server,) = [child for child in daemon.children() if "llenvs_ray.runtimes.forkserver" in child.cmdline()]
        wait_for(lambda: len(server.children()) == SPARES, 20)  # Each waits in a network to start a container.
        traced = [f"-p{process.pid}" for process in (server, *server.children())]
        delay = ["strace", "-f", *traced, "-einject=pivot_root:delay_enter=999s", "-o/dev/null"]
        with subprocess.Popen(delay, stderr=subprocess.PIPE) as tracer:
            try:
                assert all(b"attached" in tracer.stderr.readline() for _ in traced)
                with pytest.raises(StartError, match="stalled"):
                    await lab.start()
            finally:
                tracer.kill()
        assert first_processes(os.getpid()) == running
        wait_for(lambda: len(server.children(recursive=True)) < SPARES, 20)
        wait_for(lambda: not any(has_ended(child.pid) for child in daemon.children()), 20)
        await do(await lab.start(), "true")
    assert [each for each in leftovers(os.getpid()) if runtime.session in str(each)] == []


@pytest.mark.root
def test_a_stalled_dump_holds_up_neither_a_stop_nor_the_run_after_a_kill(stalling, tmp_path):
    """The deadline is far longer than this test may take."""

    def start_until_stalled_and_frozen():
        job.start(env=stalling | {"LLENVS_RAY_STALL_SECONDS": "9999"})
        (pid,) = wait_for(lambda: stalled(tmp_path))
        for first in first_processes(job.process.pid).values():
            (cgroup_of(first, "freezer") / "freezer.state").write_text("FROZEN")
        return pid

    job = JobRun(
        tmp_path, write_task(tmp_path / "t"), scripted("sleep 999 &", "true"), branch={"rollouts_per_state": 1}
    )
    pid = start_until_stalled_and_frozen()
    job.process.terminate()
    assert "Stopped" in job.finish(expect=130) and has_ended(pid) and job.leftovers() == []

    pid, killed = start_until_stalled_and_frozen(), job.process.pid
    for process in (*processes_naming(f"daemon serve llenvs-ray-{killed}-"), killed):
        os.kill(process, signal.SIGKILL)
    job.finish(expect=-signal.SIGKILL)
    with open_runtime():
        assert has_ended(pid) and leftovers(killed) == []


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
