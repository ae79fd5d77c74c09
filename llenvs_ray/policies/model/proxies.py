"""Keeps requests for a model server inside the site away from the site's proxy, which leads to the outside."""

import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from urllib.request import getproxies_environment


def bypass_proxy_for_local(hosts: Iterable[str]) -> None:
    """Add the local ones among `hosts` to `no_proxy`, which both httpx and litellm's clients read."""
    proxies = getproxies_environment()
    listed = [name.strip() for name in proxies.pop("no", "").split(",") if name.strip()]
    if proxies and "*" not in listed and (added := [host for host in hosts if host not in listed and _is_local(host)]):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*listed, *added])


def _is_local(host: str) -> bool:
    """Whether the host has a name without a domain, or an address that is not on the internet."""
    if "." not in host and ":" not in host:
        return True
    with suppress(OSError, UnicodeError):  # Behind a proxy, outside names often do not resolve.
        return not any(ipaddress.ip_address(found[4][0]).is_global for found in socket.getaddrinfo(host, None))
    return False
