"""Lists a container's TCP connections from outside, to find those that a dump would lose."""

import ipaddress
import struct
from collections.abc import Iterator

from llenvs_ray.runtimes.procfs import text_of

_ESTABLISHED = "01"

type Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def connections(pid: int) -> Iterator[tuple[Address, Address]]:
    """Yield the local and the remote address of each established TCP connection in a process's network namespace."""
    for _, own, remote, state, *_ in _tcp_sockets(pid):
        if state == _ESTABLISHED:
            yield _address(own), _address(remote)


def orphaned_data(pid: int) -> Iterator[tuple[Address, Address]]:
    """Yield the same for each socket that was closed and still has data to send. CRIU dumps only open sockets."""
    for _, own, remote, _, queues, _, _, _, _, inode, *_ in _tcp_sockets(pid):
        if inode == "0" and int(queues.partition(":")[0], 16) > 1:  # A FIN counts as 1.
            yield _address(own), _address(remote)


def _tcp_sockets(pid: int) -> list[list[str]]:
    return [row.split() for table in ("tcp", "tcp6") for row in text_of(f"/proc/{pid}/net/{table}").splitlines()[1:]]


def _address(listed: str) -> Address:
    """The kernel lists an address as 32-bit words in the machine's byte order."""
    words = [int(listed[start : start + 8], 16) for start in range(0, listed.index(":"), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return (isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped) or address
