"""Fails when Ray changes a private name that the engine relies on."""

import inspect
import re
from pathlib import Path

import pytest
import ray
from ray._private import node, ray_constants, services

import llenvs_ray
from llenvs_ray.actors import cluster, ray_internals
from llenvs_ray.core.errors import JobError


def test_the_replaced_functions_exist_are_still_called_and_are_put_back():
    before = services.start_ray_process, node.Node.start_monitor
    with ray_internals.without_cluster_services():  # This raises if a name is gone.
        assert services.start_ray_process is not before[0]
    assert (services.start_ray_process, node.Node.start_monitor) == before
    assert list(inspect.signature(services.start_ray_process).parameters)[:2] == ["command", "process_type"]
    assert "env_updates" in inspect.signature(services.start_ray_process).parameters
    for method in ("start_monitor", "start_api_server", "start_log_monitor", "start_ray_client_server"):
        assert f"self.{method}(" in inspect.getsource(node.Node)
    assert "get_dashboard_dependency_error()" in inspect.getsource(services)
    assert "ENABLE_RAY_CLUSTER" in inspect.getsource(services) and isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert "services.get_node_ip_address(" in (Path(ray.__file__).parent / "scripts/scripts.py").read_text()


def test_the_raylet_still_takes_the_flags_that_are_overridden():
    raylet = Path(services.RAYLET_EXECUTABLE).read_bytes()
    names = [flag[2:].replace("-", "_") for flag in ray_internals._RAYLET_FLAGS]
    names += [variable.removeprefix("RAY_") for variable in ray_internals._RAYLET_VARIABLES]
    assert [name for name in names if name.encode() not in raylet] == []


def test_no_other_module_uses_private_names_of_ray_and_none_uses_mocks():
    sources = {path.name: path.read_text() for path in Path(llenvs_ray.__file__).parent.rglob("*.py")}
    assert [name for name, text in sources.items() if re.search(r"\bray\._|(?<!self)\._private\.", text)] == [
        "ray_internals.py"
    ]
    assert [name for name, text in sources.items() if re.search(r"\bunittest\b", text)] == []


def test_joining_waits_for_a_head_whose_own_node_is_not_up_yet(monkeypatch):
    calls = []

    def init(address, **_):
        calls.append(address)
        if len(calls) != 3:
            raise ConnectionError("Failed to connect") from RuntimeError("No node info found")

    monkeypatch.setattr("ray.init", init)
    monkeypatch.setattr(cluster, "_stay_on_loopback", lambda: None)
    cluster._join("127.0.0.1:1", patience=30)
    assert len(calls) == 3
    with pytest.raises(JobError, match="No node info found"):
        cluster._join("127.0.0.1:1")
