"""The nodes of a Ray cluster, and whether they have the same packages as the driver."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any

from llenvs_ray.actors.calls import in_daemon_thread, require_connection
from llenvs_ray.actors.node_manager import versions
from llenvs_ray.core.allocation import Resources, node_name
from llenvs_ray.runtimes.scratch import offered_resources

_ANSWER_SECONDS = 120
NO_TOKEN = (
    "This Ray cluster wants no token, so a command in a container with a network could take it over. Start it with "
    "`llenvs-ray node`, or with RAY_AUTH_MODE=token."
)


@dataclass(frozen=True)
class RayNode:
    id: str
    name: str
    resources: Resources
    is_own: bool


def own_node() -> RayNode:
    import ray

    return RayNode(ray.get_runtime_context().get_node_id(), node_name(), offered_resources(), is_own=True)


def live_nodes() -> list[RayNode]:
    """Return the nodes that take containers, which are those with CPUs."""
    import ray

    require_connection()
    own = ray.get_runtime_context().get_node_id()
    return [
        RayNode(
            found["NodeID"],
            found["NodeManagerHostname"] if found["NodeName"] == found["NodeManagerAddress"] else found["NodeName"],
            Resources(found["Resources"]["CPU"], found["Resources"].get("memory", math.inf) / 2**20),
            found["NodeID"] == own,
        )
        for found in ray.nodes()  # type: ignore[no-untyped-call]
        if found["Alive"] and found["Resources"].get("CPU")
    ]


async def why_incompatible(node: RayNode, manager: Any) -> str | None:
    """Say how the node's packages differ from the driver's, if they do."""
    import ray

    try:
        theirs = await asyncio.wait_for(manager.versions.remote(), _ANSWER_SECONDS)
    except (ray.exceptions.RayError, TimeoutError) as error:
        if node not in await in_daemon_thread(live_nodes):
            return None
        return f"Node {node.name} cannot run the engine: {(str(error).strip().splitlines() or ['no answer'])[-1]}"
    differences = [
        f"{name} {theirs.get(name)}, not {ours}" for name, ours in versions().items() if theirs.get(name) != ours
    ]
    return f"Node {node.name} has {'; '.join(differences)}. Use one installation on all nodes." if differences else None
