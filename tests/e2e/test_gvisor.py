"""The same tasks under gVisor, whose exact snapshots need no root."""

import asyncio
import os
import signal

import psutil
import pytest
from support.host import leftovers, processes_naming
from support.jobs import JobRun
from support.paths import EXAMPLES
from support.player import MODES
from support.restore_lab import SERVER, Lab, ask, check_file_details, check_open_connection, do
from support.tasks import FEW_FILES, passes_if, write_task
from support.waiting import wait_for

from llenvs_ray import LlenvsError
from llenvs_ray.api.sharing import shared_runtime
from llenvs_ray.core.errors import ContainerLostError
from llenvs_ray.core.params import EnvParams
from llenvs_ray.env.policy import Decision

KIND = {"environment_type": "gvisor"}


@pytest.fixture(scope="module")
def one_session():
    with shared_runtime(EnvParams(**KIND)) as runtime:
        yield runtime
    wait_for(lambda: not any(runtime.session in str(left) for left in leftovers(os.getpid())), 10)


@pytest.fixture
def lab(runtime, tmp_path):
    return Lab(runtime, tmp_path, "gvisor")


@pytest.mark.parametrize("mode", [pytest.param("independent_exec", marks=pytest.mark.user), "tmux_session"])
async def test_copies_have_the_memory_and_share_nothing(lab, mode):
    live = await lab.start(mode)
    await do(live, f"echo kept >/dev/shm/x; echo 127.0.0.9 db >>/etc/hosts; rm /etc/issue\n{SERVER}")
    saved = await lab.save(live, "auto")
    copies = [copy for copy, _ in await asyncio.gather(*(lab.restore(saved) for _ in range(2)))]
    await do(copies[0], "echo own >>/dev/shm/x")
    copies.append(await lab.copy(copies[0], "snapshot_exact"))
    assert [await ask(copy) for copy in copies] == [await ask(live)] * 3
    show = "xargs </dev/shm/x; tail -n 1 /etc/hosts; [ ! -e /etc/issue ]"
    assert [await do(copy, show) for copy in copies] == [f"{x}\n127.0.0.9 db" for x in ("kept own", "kept", "kept own")]


async def test_an_open_loopback_connection_goes_on_in_every_copy(lab):
    await check_open_connection(lab)


@pytest.mark.portable
async def test_a_copy_keeps_owners_modes_links_holes_and_times(lab):
    await check_file_details(lab, "snapshot_exact")


async def test_a_replay_is_checked_from_inside(lab):
    live = await lab.start("tmux_session", dockerfile=FEW_FILES)
    for command, faithful in (("seq 3 >/f; rm /etc/issue; cd /etc", True), ("date +%N >/f", False)):
        await do(live, command)
        assert (await lab.restore(await lab.save(live, "replay")))[1].faithful is faithful


async def test_a_costly_dump_is_reused_when_nothing_changed(lab):
    live, ids = await lab.start(dockerfile=FEW_FILES), []
    for command in ("seq 3 >/f", "cat /f", "touch /f"):
        await do(live, command)
        live._checkpointer._snapshotter.seconds["dump"] = 60
        ids.append((await lab.save(live, "auto"))[0].snapshot_id)
    assert ids[0] == ids[1] != ids[2]


async def test_after_a_command_killed_the_channel_steps_go_on_and_states_are_replayed(lab):
    live = await lab.start(dockerfile=FEW_FILES)
    await lab.save(live, "auto")
    await live.step(Decision("touch /a; kill -9 -1"))
    await do(live, "sleep 99 & sleep .2")
    copy, way = await lab.restore(await lab.save(live, "auto"))
    assert way.method == "snapshot_exact+replay" and "killed the engine's process" in way.reason
    await do(copy, "ls /a && pgrep sleep")


@pytest.mark.parametrize("mode", MODES)
async def test_signals_that_spare_the_first_process_on_linux_spare_it_here(lab, mode):
    live = await lab.start(mode)
    for command in ("kill 1; kill -HUP 1; kill -INT 1; kill -QUIT 1", "pkill bash", "pkill -9 bash"):
        await live.step(Decision(f"{command}; sleep .2"))
        assert await do(live, "echo alive") == "alive"
    assert (await lab.restore(await lab.save(live, "auto")))[1].method == "snapshot_exact"


async def test_a_shell_ends_with_its_tmux_and_the_next_command_runs_once(lab):
    live = await lab.start("tmux_session")
    for command in ("pkill tmux", "kill -9 -1"):
        await live.step(Decision(f"{command}; sleep .1"))
        await do(live, "echo ran >>/log; sleep .5")
        assert await do(live, "cat /log; rm /log; pgrep -cx bash") == "ran\n1", command


@pytest.mark.portable
async def test_a_sandbox_and_its_copy_leave_no_zombie(lab):
    live = await lab.start()
    await do(live, "sleep 999 &>/dev/null &")
    copy = await lab.copy(live, "snapshot_exact")
    found = processes_naming(f"{lab.runtime.session}/runsc/").items()
    sandboxes = [psutil.Process(pid) for pid, command in found if command.startswith("runsc-sandbox")]
    stubs = [stub for sandbox in sandboxes for stub in sandbox.children(recursive=True)]
    assert len(sandboxes) == 2 and stubs
    await asyncio.gather(live.sandbox.close(), copy.sandbox.close())
    await asyncio.to_thread(wait_for, lambda: not any(stub.is_running() for stub in stubs), 30)


@pytest.mark.portable
async def test_a_sandbox_that_is_killed_from_outside_is_lost_and_not_scored(lab):
    live = await lab.start()
    for pid, command in processes_naming(f"{lab.runtime.session}/runsc/").items():
        if command.startswith("runsc-sandbox"):
            os.kill(pid, signal.SIGKILL)
    with pytest.raises(ContainerLostError):
        await live.step(Decision("true"))


@pytest.mark.portable
def test_the_image_s_user_entrypoint_and_settings_hold(play, tmp_path):
    dockerfile = """RUN useradd -m ann
USER ann
WORKDIR /home/ann
ENV A="b c"
ENTRYPOINT ["sh", "-c", "id -un >ran; exec \\"$@\\"", "sh"]
HEALTHCHECK --interval=1s CMD test -s ran"""
    run = play(write_task(tmp_path / "t", passes_if("[ -f /home/ann/x ]"), dockerfile=dockerfile), **KIND)
    assert (
        run('echo "$(id -un) $PWD $HOME $A $(cat ran) $(hostname)" >/dev/stderr; touch x')
        == "ann /home/ann /home/ann b c ann sandbox"
    )
    assert "denied" in run("touch /etc/x") and "No route" in run(": </dev/tcp/10.0.2.2/9")
    assert run.step("SUBMIT").rewards.total == 1


def test_a_policy_that_deletes_bash_scores_zero(play):
    result = play(**KIND).step("rm /usr/bin/bash")
    assert (result.info["stop_reason"], result.rewards.total) == ("container_destroyed", 0)


@pytest.mark.root
async def test_a_task_with_a_network_has_one_in_its_copies_too(lab):
    live = await lab.start(dockerfile="", files={"task.toml": ""})
    await do(live, SERVER)
    copy = await lab.copy(live, "snapshot_exact")
    assert await ask(copy) == await ask(live)
    # The user-mode stack's own gateway answers this, and the packet goes no further.
    refusal = "timeout 5 bash -c ': </dev/tcp/10.0.2.2/9'; echo $?; hostname -I"
    for each in (live, copy):
        assert (await do(each, refusal)).split()[-2:] == ["1", "10.0.2.100"]


def test_a_compose_task_is_refused_by_name(make_env, tmp_path):
    compose = {"environment/docker-compose.yaml": "services:\n  db: {image: localhost/llenvs-ray-base}\n"}
    with pytest.raises(LlenvsError, match="t has several containers"):
        make_env(write_task(tmp_path / "t", files=compose), **KIND).reset()


@pytest.mark.user
def test_the_in_memory_server_passes_in_every_copy_beside_a_task_on_podman(tmp_path):
    tasks = [
        EXAMPLES / "vault-token",
        write_task(tmp_path / "plain", solution="true\ntrue"),
    ]
    branch = {"states": [2], "rollouts_per_state": 2}
    job = JobRun(tmp_path, tasks, {"type": "oracle"}, {"text_exec_mode": "tmux_session"}, branch=branch)
    assert "no task has such a name" in job.run("environment.runtimes={gvisor: valut-*}", expect=2)
    job.run("environment.runtimes={gvisor: vault-*}")
    rows = job.table("rollouts", kind="branch")
    found = sorted((row["task_name"], row["restore_method"], row["restore_faithful"], row["reward"]) for row in rows)
    assert found == [("plain", "snapshot_fs", True, 1)] * 2 + [("vault-token", "snapshot_exact", True, 1)] * 2
    assert job.leftovers() == []
