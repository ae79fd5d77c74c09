"""Two machines under Slurm, with cgroups, CPU binding and a folder shared over NFS. One loses power during a job."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.guests import USER, booted
from support.model_server import unused_port
from support.tasks import BASE, passes_if
from support.waiting import wait_for

SLURM = """
ClusterName=site
SlurmctldHost=n1
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup,task/affinity
TaskPluginParam=cores
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
MpiDefault=none
MessageTimeout=60
SlurmdTimeout=90
NodeName=n[1-2] CPUs=2 Sockets=1 CoresPerSocket=2 RealMemory=5000
PartitionName=all Nodes=ALL Default=YES State=UP
"""
NODE = """
hostname n{number}; printf '10.7.0.1 n1\\n10.7.0.2 n2\\n' >>/etc/hosts
device=$(ip -br link | awk '/52:54:00:00:00/ {{ print $1 }}')
ip address add 10.7.0.{number}/24 dev $device; ip link set $device up
echo {slurm} >/etc/slurm/slurm.conf; printf 'ConstrainCores=yes\\nConstrainRAMSpace=yes\\n' >/etc/slurm/cgroup.conf
mkdir -p /shared /var/spool/slurmctld /var/spool/slurmd; systemctl start munge
"""
SERVER = f"""
install -d -o {USER} /export; echo '/export 10.7.0.0/24(rw,no_subtree_check,fsid=0)' >/etc/exports
printf '[nfsd]\\ngrace-time=10\\nlease-time=10\\n' >>/etc/nfs.conf; systemctl start nfs-server; slurmctld
"""
ROLLOUTS, SLOTS = 24, 4
JOB = {
    "output": "out",
    "environment": {"params": {"dataset_path": "t", "image_store": "images", "exec_timeout": 600}},
    "policy": {"type": "scripted", "commands": ["echo $RANDOM >/random"]},
    "branch": {
        "states": [1],
        "rollouts_per_state": ROLLOUTS,
        "policy": {"type": "scripted", "commands": ["nproc; sleep 30"]},
    },
    "slurm": {"options": ["--mem=5000M"]},
}
FILES = {
    "job.yaml": json.dumps(JOB),
    "t/task.toml": f'[environment]\nnetwork_mode = "no-network"\ndocker_image = "{BASE}"\n',
    "t/instruction.md": "Do the task.",
    "t/tests/test.sh": f"#!/bin/bash\n{passes_if('[ -s /random ]')}",
}
DUMP = """import json, sys, pyarrow.dataset
print(json.dumps(pyarrow.dataset.dataset(sys.argv[1]).to_table().to_pylist(), default=str))"""


def table(guest, name):
    return json.loads(guest.run(f"python -c '{DUMP}' /shared/out/{name}"))


@pytest.fixture
def nodes():
    link, options = f"127.0.0.1:{unused_port()}", "socket,model=virtio-net-pci,mac=52:54:00:00:00:0{},{}={}"
    with ExitStack() as stack:
        guests = [
            stack.enter_context(booted("bookworm", "-nic", options.format(number, role, link)))
            for number, role in ((1, "listen"), (2, "connect"))
        ]
        for number, guest in enumerate(guests, 1):
            guest.as_root(NODE.format(number=number, slurm=shlex.quote(SLURM)))
        guests[0].as_root(SERVER)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda guest: guest.as_root("mount -t nfs4 n1:/ /shared; systemctl start slurmd"), guests))
        wait_for(lambda: guests[0].run("sinfo --noheader --format='%D %t'").strip() == "2 idle")
        yield guests


@pytest.mark.timeout(3600)
def test_the_generated_script_stores_every_rollout_once_though_a_node_is_powered_off(nodes):
    first, second = nodes
    files = "\n".join(f"echo {shlex.quote(text)} >{name}" for name, text in FILES.items())
    first.run(f"cd /shared; mkdir -p t/tests\n{files}\nllenvs-ray slurm job.yaml --nodes 2 --cpus 2 --time 60 --submit")

    def is_over():
        return not first.as_root("sleep 10; squeue --noheader --states=PD,R")

    def has_begun_second_round():
        sleepers.update(second.as_root("sleep 3; pgrep -xf 'sleep 30' || true").split())
        return len(sleepers) > SLOTS or (not sleepers and is_over())

    sleepers = set()
    try:
        wait_for(has_begun_second_round, 1800)
        second.power_off()
        wait_for(is_over, 1500)
    finally:
        log = first.as_root("cat /shared/out-1.log")
    branches = [row for row in table(first, "rollouts") if row["kind"] == "branch"]
    assert len({row["rollout_id"] for row in branches}) == len(branches) == ROLLOUTS
    assert {(row["reward"], row["restore_method"]) for row in branches} == {(1, "snapshot_fs")}
    assert {row["node"] for row in branches} == {"n1", "n2"} and max(row["attempts"] for row in branches) > 1
    assert sorted(re.findall(r"Node (n\d): 2 CPUs", log)) == ["n1", "n2"]
    assert {row["observation"] for row in table(first, "steps") if "nproc" in row["action"]} == {"2"}
