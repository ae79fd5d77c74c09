"""The tests that `test_sites.py` runs inside the guests, beside those of the contract suite."""

import subprocess

import pytest
from support import one_user
from support.files import write_files
from support.jobs import JobRun, cli, scripted
from support.restore_lab import SERVER, ask, do
from support.tasks import BASE, passes_if, write_task

from llenvs_ray.env.policy import Decision

pytestmark = pytest.mark.own_ray
ASK = "cat </dev/tcp/127.0.0.1/7000"
REPLACE_FOLDER = "rm -r /etc/apt && mkdir /etc/apt"
"""The kernel's overlay cannot do this without extended attributes."""


def online_task(folder, condition):
    return write_files(
        write_task(folder, passes_if(condition)), {"task.toml": f'[environment]\ndocker_image = "{BASE}"\n'}
    )


def doctor_says(job, expect=0):
    lines = cli("doctor", job.path, expect=expect, prefix=["env"]).stdout.splitlines()
    print(*lines, sep="\n")
    return {name.rpartition(":")[2]: verdict for name, verdict in (line.split(maxsplit=1) for line in lines)}


@pytest.fixture
def params(pytestconfig):
    return {"environment_type": pytestconfig.getoption("runtime")}


def test_a_task_with_a_network_and_a_server_gets_its_values(tmp_path, params):
    test = f"[ -s /kept ] && {ASK} | cmp - /kept && grep tap0 /proc/net/route && rmdir /etc/apt"
    policy, branch = (
        scripted(REPLACE_FOLDER, f"{SERVER}\n{ASK} >/kept"),
        {"policy": scripted(), "rollouts_per_state": 1},
    )
    job = JobRun(tmp_path, online_task(tmp_path / "t", test), policy, params, branch=branch)
    assert "gVisor" not in job.run(prefix=["env"])
    assert [row["value"] for row in job.table("values")] == [0, 0, 1]
    methods = sorted(row["restore_method"] for row in job.table("rollouts", kind="branch"))
    assert methods == ["snapshot_exact", "snapshot_fs", "snapshot_fs"] and job.leftovers() == []


async def test_a_network_leads_to_the_nodes_address_and_not_to_its_loopback(lab):
    address = subprocess.check_output(["ip", "-br", "-4", "address", "show", "dummy0"], text=True).split()[2]
    live = await lab.start(files={"task.toml": f'[environment]\ndocker_image = "{BASE}"\n'})
    await do(live, SERVER)
    for each in (await lab.copy(live, "snapshot_exact"), live):
        assert await ask(each) == await ask(live)
        assert await do(each, f"head -c 3 </dev/tcp/{address.partition('/')[0]}/22") == "SSH"
        assert (await each.step(Decision("timeout 5 head -c 3 </dev/tcp/127.0.0.1/22"))).exit_code == 1
        assert "nameserver 10.0.2.3" in await do(each, "cat /etc/resolv.conf")


async def test_limits_hold_in_a_container_and_its_copies(lab):
    live = await lab.start(environment="cpus = 1\nmemory_mb = 100")
    for each in (live, await lab.copy(live, "snapshot_fs"), await lab.copy(live, "snapshot_exact")):
        limits = await do(each, "cd /sys/fs/cgroup; cat memory.max pids.max cpu.max")
        assert limits.split() == [str(100 * 2**20), "4096", "100000", "100000"]
        assert (await each.step(Decision("python3 -c 'b\"x\" * 300 * 2**20'"))).exit_code == 137


async def test_a_root_filesystem_that_dies_is_the_machines_fault(lab):
    live = await lab.start()
    assert await do(live, "stat -f -c %T /") == "fuseblk"
    subprocess.run(["pkill", "-KILL", "-f", f"upperdir=containers/{live.sandbox.container.name}/"], check=True)
    with pytest.raises(Exception, match="stopped or removed from outside"):
        await live.step(Decision("sleep 5; ls /"))
        await live.step(Decision("ls /"))


def test_doctor_finds_snapshots_in_memory(tmp_path, params):
    found = doctor_says(JobRun(tmp_path, write_task(tmp_path / "t"), scripted(), params, branch={}))
    assert found["restore"] == "files by snapshot_fs, and running processes by snapshot_exact"
    assert "in memory" in found["memory"]


def test_one_user_installs_packages(tmp_path):
    one_user.check_packages_install_and_states_have_snapshots(tmp_path, prefix=["env"])


def test_one_user_keeps_a_process_and_a_network_under_gvisor(tmp_path, params):
    task = online_task(tmp_path / "t", "[ -e /proc/$(</pid) ] && grep tap0 /proc/net/dev")
    policy = scripted("sleep 9999 &>/dev/null & echo $! >/pid")  # Python would take minutes under an emulated gVisor.
    job = JobRun(tmp_path, task, policy, params, branch=one_user.BRANCH | {"rollouts_per_state": 1})
    found = doctor_says(job)
    assert found["restore"] == "files by snapshot_fs, and running processes by gVisor"
    assert "/etc/subuid" in found["users"] and found["network"] == "ok"
    assert "Moved to gVisor" in job.run(prefix=["env"]) and [row["value"] for row in job.table("values")] == [1]


def test_without_network_namespaces_a_task_is_refused_by_name_or_shares_the_hosts(tmp_path, params):
    task = online_task(tmp_path / "t", "[ -s /random ]")
    job = JobRun(tmp_path, task, scripted("echo $RANDOM >/random"), params, branch=one_user.BRANCH)
    advice = doctor_says(job, expect=1)["network"]
    assert all(words in advice for words in ("Task t", "user.max_net_namespaces", "share_host_network"))
    job.run("environment.params.share_host_network=true", prefix=["env"])
    assert [row["value"] for row in job.table("values")] == [1]
    assert {row["restore_method"] for row in job.table("rollouts", kind="branch")} == {"snapshot_fs"}
