"""The CPUs and memory that this process may use, which under Slurm are less than the node's."""

import os
import socket
from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    cpus: float
    memory_mb: float


def own_resources() -> Resources:
    def slurm(name: str) -> int:
        return int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0

    cpus = slurm("CPUS_ON_NODE") or len(os.sched_getaffinity(0))
    memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20
    return Resources(cpus, min(slurm("MEM_PER_NODE") or slurm("MEM_PER_CPU") * cpus or memory_mb, memory_mb))


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()
