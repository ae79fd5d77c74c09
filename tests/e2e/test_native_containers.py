"""Containers that runc starts directly are as confined as Podman's own, and leave as little behind."""

import asyncio
import os
import subprocess
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from llenvs_ray.runtimes.launchers.runc import command
from llenvs_ray.runtimes.launchers.runc import launcher as runc_launcher
from support.host import first_processes, processes_naming
from support.restore_lab import do
from support.waiting import wait_for

from llenvs_ray.core.errors import RuntimeCallError, TaskError
from llenvs_ray.runtimes.base import ContainerSpec
from llenvs_ray.runtimes.daemon.client import DaemonClient
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.launchers.container import DaemonContainer
from llenvs_ray.runtimes.launchers.podman import create_request
from llenvs_ray.runtimes.launchers.podman.container import PodmanContainer
from llenvs_ray.runtimes.programs import ENV, which
from llenvs_ray.runtimes.registry import open_runtime
from llenvs_ray.sandbox.prepared_task import IDLE
from llenvs_ray.sandbox.sandbox import Sandbox

pytestmark = pytest.mark.portable

CONFINEMENT = r"""
for pid in 1 self; do grep -E '^(Uid|Gid|Cap|NoNewPrivs|Seccomp|Umask)' /proc/$pid/status; cat /proc/$pid/limits; done
id; pwd; env | sort; uname -n; ls /dev /sys/class/net; df --output=size /dev /dev/shm
stat -c '%n %A %U' . /dev/shm /etc/{mtab,hostname,resolv.conf} /run/.containerenv; cat /etc/{hostname,hosts,resolv.conf}
while read -r _ path kind options _; do echo "$path $kind ${options%%,*}"; done </proc/mounts | sort
cat /sys/fs/cgroup/{,pids/}pids.max /sys/fs/cgroup/{memory.max,memory/memory.limit_in_bytes,cpu/cpu.cfs_quota_us}
unshare --mount true; python3 -c 'import ctypes; print(ctypes.CDLL(None).swapon(b"/", 0), ctypes.CDLL(None).acct(0))'
true"""
TASKS = {
    "limited": {"environment": "cpus = 1\nmemory_mb = 300\nenv = {GIVEN = 'a b'}"},
    "own_user": {"dockerfile": "RUN useradd -m -G audio ann\nUSER ann\nWORKDIR /home/ann"},
    "network": {"dockerfile": "", "files": {"task.toml": "[environment]\n"}},
}


@pytest.mark.parametrize("kind", ["limited", "own_user", pytest.param("network", marks=pytest.mark.root)])
async def test_a_direct_container_and_its_copy_are_like_podmans_own(lab, monkeypatch, kind):
    direct = await lab.start(**TASKS[kind])
    copy = await lab.copy(direct, "snapshot_fs")
    monkeypatch.setattr(runc_launcher, "which", lambda program: None if program == "runc" else which(program))
    slower = await lab.start(**TASKS[kind])
    slower_copy = await lab.copy(slower, "snapshot_fs")
    episodes = (slower, slower_copy, direct, copy)
    assert [type(each.sandbox.container) for each in episodes] == [PodmanContainer] * 2 + [DaemonContainer] * 2
    expected, *others = [(await do(each, CONFINEMENT)).split("\n") for each in episodes]
    assert others == [expected] * 3 and "Seccomp:\t2" in expected
    assert (await lab.save(direct, "auto"))[0].fingerprint == (await lab.save(slower, "auto"))[0].fingerprint
    own = [await do(each, "readlink /proc/self/ns/{ipc,mnt,net,pid,uts}") for each in episodes]
    assert len(set(" ".join(own).split())) == 20


@pytest.mark.root
async def test_a_copy_has_a_cgroup_and_mounted_files_of_its_own(lab):
    live = await lab.start()
    copy = await lab.copy(live, "snapshot_fs")
    await do(copy, "echo other >/etc/hostname; touch /dev/shm/mine")
    later = await lab.copy(live, "snapshot_fs")
    assert [await do(each, "cat /etc/hostname; ls /dev/shm") for each in (live, later)] == ["sandbox"] * 2
    assert len({Path(f"/proc/{pid}/cgroup").read_text() for pid in first_processes(os.getpid()).values()}) == 3


@pytest.mark.root
@pytest.mark.parametrize("has_ended", [True, False])
async def test_deleting_takes_runc_only_while_a_container_runs(lab, has_ended):
    session, name = lab.runtime.session, (await lab.start()).sandbox.container.name
    cgroups = command.state(session, name)["cgroup_paths"].values()
    if has_ended:
        await lab.runtime.daemon.call(NodeDaemon.stop, name)
    with patch.object(command, "runc", wraps=command.runc) as runc:
        command.delete(session, name)
    assert runc.called != has_ended and name not in first_processes(os.getpid())
    assert cgroups and not any(map(os.path.exists, [*cgroups, command.state_folder(session) / name]))


async def test_where_runc_has_never_worked_podman_starts_the_container(lab, monkeypatch):
    async def refuse(daemon, request, *arguments):
        if request is NodeDaemon.launch:
            raise RuntimeCallError("pivot_root: invalid argument")
        return await call(daemon, request, *arguments)

    call = DaemonClient.call
    monkeypatch.setattr(DaemonClient, "call", refuse)
    live = await lab.start(environment="env = {UNTRIED = 'settings'}")
    await do(live, "echo kept >/f")
    copy = await lab.copy(live, "snapshot_fs")
    assert isinstance(copy.sandbox.container, PodmanContainer) and await do(copy, "cat /f") == "kept"


@pytest.mark.root
async def test_a_network_that_siblings_would_share_is_refused(lab, monkeypatch):
    for module in (runc_launcher, create_request):
        monkeypatch.setattr(module, "which", lambda name: None if name in ("slirp4netns", "pasta") else which(name))
    with pytest.raises(TaskError, match="takes slirp4netns"):
        await lab.start(**TASKS["network"])


@pytest.mark.root
async def test_a_container_with_a_network_unmounts_nothing_of_the_hosts(lab, tmp_path):
    (inner := tmp_path / "shared/inner").mkdir(parents=True)
    subprocess.run(["mount", "--bind", "--make-shared", inner.parent, inner.parent], check=True)
    try:
        subprocess.run(["mount", "-t", "tmpfs", "none", inner], check=True)
        await lab.start(**TASKS["network"])
        assert inner.is_mount()
    finally:
        subprocess.run(["umount", "--lazy", inner.parent], check=True)


async def test_starts_that_are_cancelled_at_any_moment_leave_no_process(lab):
    await (await lab.start()).sandbox.close()
    for milliseconds in range(0, 200, 10):
        starting = asyncio.create_task(Sandbox.start(lab.prepared))
        await asyncio.sleep(milliseconds / 1000)
        starting.cancel()
        (outcome,) = await asyncio.gather(starting, return_exceptions=True)
        if isinstance(outcome, Sandbox):
            await outcome.close()
    daemon = psutil.Process(max(processes_naming(f"daemon serve {lab.runtime.session}")))
    wait_for(lambda: not list(lab.runtime.scratch.glob("containers/*")), 20)
    wait_for(lambda: not first_processes(os.getpid()) and len(daemon.children()) == 1, 20)  # Podman's service.


async def test_neither_a_dead_caller_nor_an_unnamed_process_holds_up_a_removal(lab, tmp_path):
    container = (await lab.start()).sandbox.container
    for number in "012":
        os.mkfifo(tmp_path / number)
    with pytest.raises(RuntimeCallError):
        await container.execute(["true"], str(tmp_path))
    # This runc starts the process, and then fails.
    lying = tmp_path / "bin" / "runc"
    lying.parent.mkdir()
    lying.write_text(f'#!/bin/bash\n{which("runc")} "$@" || exit\n[[ $* != *" exec "* ]]\n')
    lying.chmod(0o755)
    with patch.dict(ENV, PATH=f"{lying.parent}:{ENV['PATH']}"), open_runtime() as runtime:
        container = await runtime.start(ContainerSpec(container.image, IDLE))
        with pytest.raises(RuntimeCallError):
            await container.attach(["sleep", "99"])
        await asyncio.wait_for(container.remove(), 30)
        assert container.name not in first_processes(os.getpid())


@pytest.mark.root
async def test_the_first_step_is_not_lost_when_the_panes_relay_is_slow_to_start(lab):
    """strace holds up the first time that each process opens the FIFO by which a step is typed."""
    live = await lab.start("tmux_session")
    (first,) = first_processes(os.getpid()).values()
    inner = (await live.sandbox.channel.call("script", "printf $$"))[1].decode()
    (channel,) = [
        process.pid
        for process in psutil.process_iter(["name"])
        if process.info["name"] == "llenvs-ray" and _is(process.pid, inner, first)
    ]
    delay = ["strace", "-f", f"-p{channel}", "-Pkeys", "-einject=openat:delay_enter=1s:when=1", "-o/dev/null"]
    with subprocess.Popen(delay, stderr=subprocess.PIPE) as tracer:
        try:
            assert b"attached" in tracer.stderr.readline()
            assert "a new one was started" in await do(live, "exit")
            assert await do(live, "echo typed") == "typed"
        finally:
            tracer.terminate()


def _is(pid, inner, first):
    try:
        is_inside = os.readlink(f"/proc/{pid}/ns/pid") == os.readlink(f"/proc/{first}/ns/pid")
        return is_inside and f"NSpid:\t{pid}\t{inner}\n" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
