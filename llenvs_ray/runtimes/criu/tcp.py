"""Lists a container's TCP connections from outside, to find those that a dump would lose."""

import ipaddress
import struct
from collections.abc import Iterator

from llenvs_ray.runtimes.criu.network_lock import LockNeed
from llenvs_ray.runtimes.procfs import text_of

_ESTABLISHED, _NO_OWNER = "01", "0"
_UNCONNECTED = ("07", "0A")
"""The states of a socket that is closed or listens."""

type Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def connections(pid: int) -> Iterator[tuple[Address, Address]]:
    """Yield the local and the remote address of each TCP connection that a process in `pid`'s network holds."""
    for _, own, remote, *_ in _held_connections(pid):
        yield _address(own), _address(remote)


def lock_need(pid: int) -> LockNeed:
    is_idle = [
        state == _ESTABLISHED and not _unacknowledged(queues) for _, _, _, state, queues, *_ in _held_connections(pid)
    ]
    return "none" if not is_idle else "wanted" if all(is_idle) else "required"


def orphaned_data(pid: int) -> Iterator[tuple[Address, Address]]:
    """Yield the same for each socket that was closed and still has data to send. CRIU dumps only open sockets."""
    for _, own, remote, _, queues, _, _, _, _, inode, *_ in _tcp_sockets(pid):
        if inode == _NO_OWNER and _unacknowledged(queues) > 1:  # A FIN counts as 1.
            yield _address(own), _address(remote)


def _held_connections(pid: int) -> list[list[str]]:
    return [row for row in _tcp_sockets(pid) if row[3] not in _UNCONNECTED and row[9] != _NO_OWNER]


def _unacknowledged(queues: str) -> int:
    return int(queues.partition(":")[0], 16)


def _tcp_sockets(pid: int) -> list[list[str]]:
    """Reading a table walks the sockets of the whole machine, so one that is counted as empty is left out."""
    counts = text_of(f"/proc/{pid}/net/sockstat") + text_of(f"/proc/{pid}/net/sockstat6")
    tables = (table for table in ("tcp", "tcp6") if f"{table.upper()}: inuse 0" not in counts)
    return [row.split() for table in tables for row in text_of(f"/proc/{pid}/net/{table}").splitlines()[1:]]


def _address(listed: str) -> Address:
    """The kernel lists an address as 32-bit words in the machine's byte order."""
    words = [int(listed[start : start + 8], 16) for start in range(0, listed.index(":"), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return (isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped) or address
