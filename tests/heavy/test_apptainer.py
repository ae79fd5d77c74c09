"""Apptainer, beyond the contract suite."""

import os
import signal
import subprocess
import tarfile

import pytest
from support.compose_tasks import SHOP, compose_task
from support.host import podman, processes_naming
from support.jobs import JobRun, cli, demo, scripted
from support.player import Player
from support.refused_dumps import check_a_task_moves
from support.registry_server import serving
from support.restore_lab import Lab, check_file_details, do
from support.tasks import BASE, write_task
from support.waiting import wait_for

from llenvs_ray import LlenvsError
from llenvs_ray.core.params import EnvParams
from llenvs_ray.runtimes.images import sif
from llenvs_ray.runtimes.programs import ENV, which
from llenvs_ray.runtimes.registry import open_runtime

pytestmark = pytest.mark.user
APPTAINER = {"environment_type": "apptainer-hpc"}


def test_the_demo_gives_values(tmp_path):
    job = demo(tmp_path, "apptainer-hpc")
    state = job.table("states")[-1]["state_id"]
    assert cli("shell", job.output, state, typed="cat /etc/hostname; exit 7\n", expect=7).stdout.strip() == "sandbox"


def test_a_container_starts_in_app_and_has_nothing_of_the_hosts(play, tmp_path, monkeypatch):
    monkeypatch.setitem(ENV, "APPTAINER_BIND", str(tmp_path))
    run = play(**APPTAINER, runtime_probing=True)
    assert run(f"pwd; ls -d {tmp_path} {os.path.expanduser('~')} 2>/dev/null; env | grep -ci apptainer").split()[
        :2
    ] == ["/app", "0"]
    assert run("stat -c %G /etc/shadow; mount -t tmpfs none /mnt 2>/dev/null || echo refused") == "shadow\nrefused"
    assert run("cut -d ' ' -f 5 /proc/self/mountinfo | grep -E '^/etc/(hosts|localtime|resolv)'") == "/etc/resolv.conf"
    run("sleep 99 & sleep .1")
    assert run.state.hidden.fs_restore_risk_reasons == ("extra_processes:sleep",)


def test_without_a_pid_namespace_the_probe_and_the_removal_still_know_the_containers_processes(play):
    run = play(**APPTAINER, pid_namespace=False, runtime_probing=True, text_exec_mode="tmux_session")
    assert run(f"ls -d /proc/{os.getpid()}") == f"/proc/{os.getpid()}" and not run.state.hidden.fs_restore_risk_now
    run("setsid sleep 98765 & sleep .1")
    assert run.state.hidden.fs_restore_risk_reasons == ("extra_processes:sleep",)
    run.env.close()
    wait_for(lambda: not processes_naming("sleep 98765"), 5)


async def test_a_sandbox_copy_has_snapshots_of_files_too(tmp_path):
    with open_runtime(EnvParams(**APPTAINER, rootfs_mode="sandbox")) as runtime:
        await check_file_details(lab := Lab(runtime, tmp_path, "apptainer-hpc"), "snapshot_fs")
        live = await lab.start()
        assert await do(live, "stat -f -c %T /") != "overlayfs"
        for command in [
            "mkdir -p /d/e /f; ln -s /tmp /l; rm /etc/motd",
            "rm -r /d /f /l; touch /d; mkdir /l; touch /l/in",
        ]:
            await do(live, command)
            await lab.save(live, "snapshot_fs")
        look = "ls -d /etc/motd /f /tmp/in 2>/dev/null; stat -c %F /d /l /l/in"
        assert await do(await lab.copy(live, "snapshot_fs"), look) == await do(live, look)
        _, way = await lab.restore(await lab.save(live, "replay"))
        assert way.faithful


@pytest.mark.parametrize("rootfs_mode", ["overlay", "sandbox"])
def test_a_checkpoint_file_brings_the_files_back_and_no_process(play, tmp_path, rootfs_mode):
    run, archive = play(**APPTAINER, rootfs_mode=rootfs_mode, text_exec_mode="tmux_session"), tmp_path / "a/files.tar"
    run("echo kept >/app/a; chown 12:34 /app/a; rm /etc/motd; sleep 99 &")
    run.env.export_checkpoint(archive)
    run("rm /app/a; touch /app/b /etc/motd")
    tarfile.open(tmp_path / "other.tar", "w").close()
    for bad in ("other.tar", "missing.tar"):
        with pytest.raises(LlenvsError, match=bad):
            run.env.restore_checkpoint(tmp_path / bad)
    assert run("ls /app; pgrep -c sleep") == "b\n1"
    run.env.restore_checkpoint(archive)
    assert run("cat /app/*; stat -c %u:%g /app/*; ls /etc | grep -cx motd; pgrep -c sleep").split() == [
        "kept",
        "12:34",
        "0",
        "0",
    ]


def test_a_prebuilt_image_needs_no_podman(play, tmp_path, monkeypatch):
    podman("save", "--quiet", "--format=oci-archive", f"--output={tmp_path}/base.tar", BASE)
    monkeypatch.setattr(sif, "which", lambda program: None if program == "podman" else which(program))
    with serving(tmp_path / "base.tar") as registry:
        toml = write_task(tmp_path / "t") / "task.toml"
        toml.write_text(toml.read_text().replace(BASE, f"{registry}/base:1"))
        assert play(toml.parent, **APPTAINER)("echo $LANG; stat -c %G /etc/shadow") == "C.UTF-8\nshadow"
    with pytest.raises(LlenvsError, match="It takes Podman"):
        play(write_task(tmp_path / "built", dockerfile="RUN : unbuilt"), **APPTAINER)


def test_a_killed_container_is_retried_and_clean_removes_what_a_killed_daemon_left(tmp_path):
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("exec sleep 87654"), APPTAINER)
    process = job.start()
    (sleeper,) = wait_for(lambda: processes_naming("sleep 87654"))
    (first,) = subprocess.run(
        ["pgrep", "-f", "^bash.*llenvs-ray-idle$", "--ns", str(sleeper), "--nslist", "pid"], capture_output=True
    ).stdout.split()
    os.kill(int(first), signal.SIGKILL)
    wait_for(lambda: set(processes_naming("sleep 87654")) - {sleeper})
    for daemon in processes_naming(f"daemon serve llenvs-ray-{process.pid}-"):
        os.kill(daemon, signal.SIGKILL)
    process.kill()
    job.finish(expect=-9)
    cli("clean")
    wait_for(lambda: not job.leftovers() and not processes_naming("sleep 87654"), 20)


def test_a_job_that_requires_a_seccomp_filter_is_refused(tmp_path):
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted(), APPTAINER | {"seccomp": "required"})
    assert "only Podman has a filter to give" in job.run(expect=2) and job.table("rollouts") == []


@pytest.mark.parametrize("rootfs_mode", ["overlay", "sandbox"])
def test_a_task_moves_to_gvisor_on_its_sif_file(tmp_path, rootfs_mode):
    check_a_task_moves(tmp_path, **APPTAINER, rootfs_mode=rootfs_mode)


def test_a_compose_task_is_copied_with_its_services(play, tmp_path):
    run = play(compose_task(tmp_path / "shop", SHOP, dockerfile=""), **APPTAINER)
    run("echo mine >/site/mine")
    (env,) = run.env.fork()
    with env:
        assert env.state.metadata.info["restore_method"] == "snapshot_exact"
        assert Player(env, env.state)("curl -s web/mine files/name").split() == ["mine", "files"]
