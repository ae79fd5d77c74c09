"""Fails a unit test that starts a container, Ray or the node daemon, or that reaches beyond loopback."""

import ipaddress
import os
import re
import sys

import pytest

# Ray's workers, the node daemon and the forked command line all start as Python programs.
FORBIDDEN_PROGRAM = re.compile(
    r"podman.*|docker|runc|crun|runsc|criu|apptainer|ray|raylet|gcs_server|llenvs-ray|python[\d.]*"
)


class Guard:
    """An audit hook. It also records what it refuses, since the code under test may catch the exception."""

    def __init__(self):
        self.is_on, self.refused = False, []

    def __call__(self, event, arguments):
        if not self.is_on:
            return
        if event in ("subprocess.Popen", "os.posix_spawn", "os.exec"):
            words = arguments[1] if isinstance(arguments[1], list | tuple) else [arguments[1]]
            if FORBIDDEN_PROGRAM.fullmatch(os.path.basename(os.fsdecode(words[0]))):
                self.refuse(f"start {words}")
        elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            self.check_host(arguments[1][0])
        elif event == "socket.getaddrinfo":
            self.check_host(arguments[0])

    def check_host(self, host):
        host = os.fsdecode(host or "localhost")
        try:
            is_local = ipaddress.ip_address(host).is_loopback
        except ValueError:
            is_local = host == "localhost"
        if not is_local:
            self.refuse(f"reach {host}")

    def refuse(self, action):
        self.refused.append(action)
        raise PermissionError(f"A unit test may not {action}.")


GUARD = Guard()
sys.addaudithook(GUARD)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    GUARD.is_on = True
    try:
        return (yield)
    finally:
        GUARD.is_on, refused, GUARD.refused = False, GUARD.refused, []
        if refused:
            pytest.fail(f"This test tried to {refused[0]}, so it belongs in tests/e2e.", pytrace=False)


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call
