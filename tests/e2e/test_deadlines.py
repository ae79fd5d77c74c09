"""A program or daemon that stalls is given up, and one that makes progress is waited for."""

import asyncio
import pickle
import subprocess
from pathlib import Path

import pytest
from support.host import has_ended
from support.waiting import stalled_pid, wait_for

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes import deadlines, programs
from llenvs_ray.runtimes.daemon import client
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.deadlines import StalledError


def test_a_stalled_program_is_killed_with_all_that_it_started(tmp_path):
    script = "setsid sleep 999 & echo $! >pids; (sleep 999 & echo $! >>pids); kill -STOP $$"
    with pytest.raises(StalledError, match="stalled for 2 s"):
        programs.run(["sh", "-c", script], 2, cwd=tmp_path)
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert len(pids) == 2 and wait_for(lambda: all(map(has_ended, pids)))


def test_a_program_that_shows_progress_may_take_longer():
    looks = iter(range(10**6))
    with subprocess.Popen(["sleep", "1"]) as process, deadlines.watched(process, "sleep", 0.3, lambda: next(looks)):
        assert process.wait() == 0


async def test_cancelling_a_call_ends_its_program(tmp_path):
    script = ["sh", "-c", "echo $$ >stalled; exec sleep 999"]
    call = asyncio.create_task(deadlines.in_thread(programs.run, script, 999, cwd=tmp_path))
    pid = await asyncio.to_thread(stalled_pid, tmp_path)
    call.cancel()
    await asyncio.to_thread(wait_for, lambda: has_ended(pid))


async def test_a_slow_daemon_is_waited_for_and_a_silent_one_is_not(tmp_path, monkeypatch):
    async def serve(reader, writer):
        request, *_ = pickle.loads(await reader.read(2**16))
        await asyncio.sleep(999 if is_silent else 0 if request is NodeDaemon.ping else 1.5)
        writer.write(pickle.dumps(7))
        writer.close()

    monkeypatch.setattr(client, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(client, "SOCKETS", Path())
    monkeypatch.chdir(tmp_path)
    server, is_silent = await asyncio.start_unix_server(serve, client.SOCKET_NAME), False
    assert await client.call_daemon(".", NodeDaemon.disk_usage) == 7
    is_silent = True
    with pytest.raises(MachineError, match="does not answer"):
        await client.call_daemon(".", NodeDaemon.disk_usage)
    server.close()
