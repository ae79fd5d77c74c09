"""A private network among one rollout's compose services, which needs neither root nor an interface on the host.

The bridge lies inside the first container's network namespace, and so disappears with it.
"""

from pathlib import Path

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.programs import run

_DEVICE = "services"
_SUBNET = "10.213.0"


def connect_services(_: NodeDaemon, pids: dict[str, int]) -> None:
    """Link containers that are set up but not started, and add their names to /etc/hosts. This is a daemon request."""
    addresses = {name: f"{_SUBNET}.{number}" for number, name in enumerate(pids, 2)}
    hub, *others = pids.values()
    wiring = [f"link add {_DEVICE} type bridge forward_delay 0"]
    for number, pid in enumerate(others):
        wiring.append(f"link add port{number} master {_DEVICE} up type veth peer name {_DEVICE} netns {pid}")
    hosts = "".join(f"{address}\t{name}\n" for name, address in addresses.items())
    for name, pid in pids.items():
        own = [f"address add {addresses[name]}/24 dev {_DEVICE}", f"link set {_DEVICE} up"]
        _ip(pid, wiring + own if pid == hub else own)
        # The runtime or the engine put this file there, never the image, so it is no link.
        with Path(f"/proc/{pid}/root/etc/hosts").open("a") as file:
            file.write(hosts)


def _ip(pid: int, commands: list[str]) -> None:
    done = run(["nsenter", f"--target={pid}", "--net", "ip", "-batch", "-"], text="\n".join(commands))
    if done.returncode:
        raise RuntimeCallError(f"The services cannot be connected (this needs iproute2): {done.stderr.strip()}")
