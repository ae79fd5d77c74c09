"""Recognises the machine's limits in a container program's errors. No retry gets past one, so each stops the run."""

import re

from llenvs_ray.core.errors import MachineError

_LIMITS = {
    r"exceeded num_locks": "Podman has no lock left for another container. Lower `cluster.max_containers`, remove old "
    "containers and volumes, or raise `num_locks` in containers.conf and run `podman system renumber`",
    r"(session key|keyring).*quota exceeded": "This user's quota of kernel keys (kernel.keys.maxkeys) is used up, and "
    "each container takes one. Lower `cluster.max_containers`, or set `keyring = false` in containers.conf",
    r"no more namespaces are allowed": "This user has all the namespaces that the sysctls user.max_*_namespaces allow. "
    "Lower `cluster.max_containers`, or ask for higher limits",
    r"no space left on device": "The disk of the container store or the scratch folder is full. Make room, or set "
    "LLENVS_RAY_SCRATCH",
}


def raise_if_at_a_limit(output: str) -> None:
    for pattern, advice in _LIMITS.items():
        if re.search(pattern, output, re.IGNORECASE):
            raise MachineError(f"{advice}. The runtime said: {output.strip()[-300:]}")
