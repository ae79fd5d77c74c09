"""Every use of Ray's private names. They can change in any release, so Ray is pinned and a test checks them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_RAYLET_FLAGS = {
    # A raylet insists on starting two agents. `cat` does nothing, and ends when the raylet closes its input.
    "--dashboard_agent_command": "cat",
    "--runtime_env_agent_command": "cat",
    # The raylet would wait for the agents to report their ports. It never calls them: no actor has a runtime env.
    "--metrics-agent-port": "-1",
    "--metrics_export_port": "-1",
    "--dashboard_agent_listen_port": "-1",
    "--runtime_env_agent_port": "1",
}
_RAYLET_VARIABLES = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}


@contextmanager
def without_cluster_services() -> Iterator[None]:
    """Have a node leave out the processes for dashboards, metrics and runtime environments.

    They take most of its start-up time, and a raylet gives up if its agents take over 15 s to import their modules.
    """
    from ray._private import node, ray_constants, services, utils

    start_process = services.start_ray_process

    def start_without_agents(command: list[str], kind: str, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:  # Of a repeated flag, the last one counts.
            command = [*command, *(f"{flag}={value}" for flag, value in _RAYLET_FLAGS.items())]
            options["env_updates"] = (options.get("env_updates") or {}) | _RAYLET_VARIABLES
        return start_process(command, kind, **options)

    with ExitStack() as stack:
        for method in ("start_monitor", "start_api_server", "start_log_monitor", "start_ray_client_server"):
            _replace(stack, node.Node, method, lambda *arguments, **options: None)
        _replace(stack, services, "start_ray_process", start_without_agents)
        _replace(stack, utils, "get_dashboard_dependency_error", ImportError)  # The original makes slow imports.
        yield


def stay_on_loopback() -> None:
    """Make a Ray that is imported already use 127.0.0.1. It has read the variable for that on import."""
    from ray._private import ray_constants

    _replace(ExitStack(), ray_constants, "ENABLE_RAY_CLUSTER", False)


def run_cli(*, on_loopback: bool) -> None:
    """Run the `ray` command. `on_loopback` makes 127.0.0.1 the node's address."""
    from ray._private import services
    from ray.scripts.scripts import main

    with ExitStack() as stack:
        if on_loopback:
            _replace(stack, services, "get_node_ip_address", lambda address=None: "127.0.0.1")
        main()  # type: ignore[no-untyped-call]


def _replace(stack: ExitStack, owner: object, name: str, value: Callable[..., object] | bool) -> None:
    """Set an attribute until `stack` closes. Raises `AttributeError` if Ray has no such name."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
