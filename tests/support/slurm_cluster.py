"""A real Slurm of two nodes, in a network namespace of its own. Each claims 64 CPUs."""

import os
import secrets
import subprocess
from contextlib import ExitStack

from support.waiting import wait_for

ADDRESS = "10.77.0.1"
SETTINGS = """
ClusterName=test
SlurmctldHost={address}
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PropagateResourceLimits=NONE
ReturnToService=2
NodeName=n1 NodeHostname={address} Port=17001 CPUs=64
NodeName=n2 NodeHostname={address} Port=17002 CPUs=64
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.env = folder, {"SLURM_CONF": str(folder / "slurm.conf")}

    def __enter__(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(SETTINGS.format(address=ADDRESS, folder=folder))
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(64))
        network = f"ip link set lo up && ip address add {ADDRESS}/32 dev lo && hostname {ADDRESS} && echo && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(subprocess.Popen(["unshare", "--net", "--uts", "sh", "-c", network], **pipes))
        assert holder.stdout.readline()
        self.within = ["nsenter", f"--target={holder.pid}", "--net", "--uts"]
        files = [f"--{name}={folder}/{file}" for name, file in [("socket", "munge.sock"), ("key-file", "key")]]
        self._daemon(
            "munged", "--foreground", "--force", *files, f"--pid-file={folder}/pid", f"--seed-file={folder}/seed"
        )
        wait_for((folder / "munge.sock").exists)
        self._daemon("slurmctld", "-D")
        for node in ("n1", "n2"):
            # As on Debian, a node's name gives a loopback address.
            self._daemon("unshare", "--uts", "sh", "-c", f"hostname 127.0.1.1 && exec slurmd -D -N {node}")
        self.callback(self._cancel_all)
        wait_for(lambda: self("sinfo", "--noheader", "--format=%D %t") == "2 idle", 60)
        return self

    def __call__(self, *command):
        return subprocess.run(
            [*self.within, *command], env=os.environ | self.env, capture_output=True, text=True
        ).stdout.strip()

    def _daemon(self, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        daemon = self.enter_context(subprocess.Popen([*self.within, *command], env=os.environ | self.env, **quiet))
        self.callback(daemon.terminate)

    def _cancel_all(self):
        self("scancel", "--partition=all")
        wait_for(lambda: not self("squeue", "--noheader"), 90)
