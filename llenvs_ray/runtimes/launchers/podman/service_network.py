"""A private network among the compose services that Podman runs.

The bridge lies inside the first container's network namespace, and so disappears with it.
"""

from collections.abc import Mapping
from pathlib import Path

from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.launchers.compose.network import DEVICE, Member, hosts_lines, own_commands, run_ip


def connect_services(_: NodeDaemon, pids: dict[str, int], members: Mapping[str, Member]) -> None:
    """Link containers that are set up but not started, and add their names to /etc/hosts. This is a daemon request."""
    hub, *others = pids.values()
    wiring = [f"link add {DEVICE} type bridge forward_delay 0"]
    for number, pid in enumerate(others):
        wiring.append(f"link add port{number} master {DEVICE} up type veth peer name {DEVICE} netns {pid}")
    for name, pid in pids.items():
        own = own_commands(name, members)
        run_ip(wiring + own if pid == hub else own, ["nsenter", f"--target={pid}", "--net"])
        # The runtime or the engine put this file there, never the image, so it is no link.
        with Path(f"/proc/{pid}/root/etc/hosts").open("a") as file:
            file.write(hosts_lines(name, members))
