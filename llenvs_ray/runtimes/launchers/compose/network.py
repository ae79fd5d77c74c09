"""A private network among one rollout's services, which needs neither root nor an interface on the host.

The bridge has a network namespace of its own. While it is down, packets between the services are dropped, but each
service keeps its route, so none goes to the outside and no connection is reset. Addresses follow from the order of the
services, so a copy has its original's.
"""

import ipaddress
import os
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.programs import run

DEVICE = "services"
SUBNET = ipaddress.IPv4Network("10.213.0.0/24")
"""`probe.sh` knows it too."""
_FIRST_PORT_INDEX = 100
"""The kernel can take a second to bring up a veth pair whose ends have the same interface index."""


class Member(NamedTuple):
    aliases: Sequence[str]
    """The further names of a service."""
    networks: frozenset[str]


def service_addresses(names: Iterable[str]) -> dict[str, ipaddress.IPv4Address]:
    return {name: SUBNET[number] for number, name in enumerate(names, 2)}


def hosts_lines(own: str, members: Mapping[str, Member]) -> str:
    """Name the services that share a network with this one."""
    addresses = service_addresses(members).items()
    reached = ((name, address) for name, address in addresses if members[name].networks & members[own].networks)
    return "".join(f"{address}\t{' '.join([name, *members[name].aliases])}\n" for name, address in reached)


def lone_hosts_line(name: str, aliases: Sequence[str]) -> str:
    """A service that is not on the network still finds its own names."""
    return f"127.0.1.1\t{' '.join([name, *aliases])}\n"


def own_commands(own: str, members: Mapping[str, Member]) -> list[str]:
    """Return the commands for `ip` that give a service its address, and no route to the services of other networks."""
    addresses = service_addresses(members)
    apart = (name for name, member in members.items() if not member.networks & members[own].networks)
    commands = [f"address add {addresses[own]}/{SUBNET.prefixlen} dev {DEVICE}", f"link set {DEVICE} up"]
    return commands + [f"route add unreachable {addresses[name]}" for name in apart]


def run_ip(commands: Sequence[str], prefix: Sequence[str] = ()) -> None:
    if (done := run([*prefix, "ip", "-batch", "-"], text="\n".join(commands))).returncode:
        raise RuntimeCallError(f"The services cannot be connected (this needs iproute2): {done.stderr.strip()}")


class Bridge:
    def __init__(self, namespaces: Mapping[str, int], members: Mapping[str, Member]) -> None:
        """`namespaces` has each service's network namespace. The bridge starts out down."""
        self._socket = _in_thread(partial(_wire, namespaces, members))
        """It is all that keeps the bridge's namespace alive."""

    def connect(self) -> None:
        kernel.set_link(self._socket, DEVICE, up=True)

    def disconnect(self) -> None:
        kernel.set_link(self._socket, DEVICE, up=False)

    def close(self) -> None:
        self._socket.close()


def _wire(namespaces: Mapping[str, int], members: Mapping[str, Member]) -> socket.socket:
    addresses = service_addresses(namespaces)
    hardware = {name: f"02:00:{address.packed.hex(':')}" for name, address in addresses.items()}
    os.unshare(os.CLONE_NEWNET)
    with socket.socket() as holder:
        wiring = [f"link add {DEVICE} type bridge forward_delay 0"]
        for index, (name, namespace) in enumerate(namespaces.items(), _FIRST_PORT_INDEX):
            peer = f"name {DEVICE} address {hardware[name]} netns /proc/{os.getpid()}/fd/{namespace}"
            wiring.append(f"link add port{index} index {index} master {DEVICE} up type veth peer {peer}")
        run_ip(wiring)
        for name, namespace in namespaces.items():
            os.setns(namespace)
            own = own_commands(name, members)
            # Without fixed neighbours, a look-up that fails while the bridge is down would be reported to a process.
            others = (other for other in namespaces if other != name)
            run_ip(own + [f"neighbour add {addresses[each]} lladdr {hardware[each]} dev {DEVICE}" for each in others])
        return holder.dup()


def _in_thread[T](work: Callable[[], T]) -> T:
    """A change of network namespace moves only the calling thread, so it is made in one that ends afterwards."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
