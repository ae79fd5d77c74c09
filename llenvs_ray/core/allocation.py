"""Finds the CPUs and memory that this process may use. Under Slurm, that can be less than the node has."""

import os
import socket
from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    cpus: float
    memory_mb: float


def allocated_resources() -> Resources:
    """Return the machine's CPUs and memory, within this process's CPU affinity and its Slurm allocation."""

    def slurm_number(name: str) -> int:
        return int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0

    bound = len(os.sched_getaffinity(0))
    allocated = slurm_number("CPUS_ON_NODE") or bound
    memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20
    granted_mb = slurm_number("MEM_PER_NODE") or slurm_number("MEM_PER_CPU") * allocated or memory_mb
    return Resources(min(allocated, bound), min(granted_mb, memory_mb))


def node_name() -> str:
    """Return the name that Slurm gives this node, or the host name outside Slurm."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()
