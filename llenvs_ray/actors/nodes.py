"""The nodes of a Ray cluster, and whether they are alike."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any

from llenvs_ray.actors.agent import versions
from llenvs_ray.actors.calls import aside
from llenvs_ray.core.allocation import Resources

_ANSWER_SECONDS = 120
NO_TOKEN = (
    "This Ray cluster wants no token, so a command in a container with a network could take it over. Start it with "
    "`llenvs-ray node`, or with RAY_AUTH_MODE=token."
)


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    resources: Resources
    is_own: bool


def live_nodes() -> list[Node]:
    """Those without CPUs take no containers."""
    import ray

    own = ray.get_runtime_context().get_node_id()
    return [
        Node(
            found["NodeID"],
            found["NodeManagerHostname"] if found["NodeName"] == found["NodeManagerAddress"] else found["NodeName"],
            Resources(found["Resources"]["CPU"], found["Resources"].get("memory", math.inf) / 2**20),
            found["NodeID"] == own,
        )
        for found in ray.nodes()  # type: ignore[no-untyped-call]
        if found["Alive"] and found["Resources"].get("CPU")
    ]


async def why_unfit(node: Node, agent: Any) -> str | None:
    """How its packages differ from the driver's."""
    import ray

    try:
        theirs = await asyncio.wait_for(agent.versions.remote(), _ANSWER_SECONDS)
    except (ray.exceptions.RayError, TimeoutError) as error:
        if node not in await aside(live_nodes):
            return None
        return f"Node {node.name} cannot run the engine: {(str(error).strip().splitlines() or ['no answer'])[-1]}"
    differences = [
        f"{name} {theirs.get(name)}, not {ours}" for name, ours in versions().items() if theirs.get(name) != ours
    ]
    return f"Node {node.name} has {'; '.join(differences)}. Use one installation on all nodes." if differences else None
