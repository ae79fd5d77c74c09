import asyncio
import os
from contextlib import ExitStack

import pytest
from hypothesis import settings
from model_server import ModelServer
from support import IS_ROOT, Player, write_task

from llenvs_ray import HarborAdapter
from llenvs_ray.runtimes.podman.session import open_podman

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and not IS_ROOT:
        pytest.skip("needs root, for CRIU, cgroups or mounts")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip fails in CI: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if asyncio.iscoroutinefunction(test):
        pyfuncitem.obj = lambda **arguments: asyncio.run(test(**arguments))


@pytest.fixture
def play(tmp_path):
    """Opens an environment on a task, by default a trivial one, and resets it."""
    with ExitStack() as stack:

        def start(task=None, **params):
            task = task or write_task(tmp_path / "trivial")
            return Player(stack.enter_context(HarborAdapter().get_environment(dataset_path=task, **params)))

        yield start


@pytest.fixture
def runtime():
    with open_podman() as opened:
        yield opened


@pytest.fixture
def model_server():
    with ModelServer() as server:
        yield server
