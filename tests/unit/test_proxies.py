"""A site's proxy carries only the requests for servers outside the site."""

import os
import socket

import pytest

from llenvs_ray.policies.model.proxies import bypass_proxy_for_local

ADDRESSES = {"gpu.site.example": "10.1.2.3", "api.example": "93.184.216.34", "::1": "::1"}


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    def look_up(host, _):
        if host not in ADDRESSES:
            raise socket.gaierror
        return [(0, 0, 0, "", (ADDRESSES[host], 0))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(os, "environ", {"https_proxy": "http://proxy:3128", "NO_PROXY": "mirror"})


def test_local_hosts_join_those_that_are_listed_once():
    for _ in range(2):
        bypass_proxy_for_local(["nid001", "unresolved.example", *ADDRESSES])
    assert os.environ["no_proxy"] == "mirror,nid001,gpu.site.example,::1"
