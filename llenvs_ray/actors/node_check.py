"""Checks for `doctor` whether each node of a running cluster could take a job's containers."""

import asyncio
from pathlib import Path

from llenvs_ray.actors import cluster
from llenvs_ray.actors.calls import actor_on
from llenvs_ray.actors.node_manager import NodeConfig, NodeManager, WorkerEnv
from llenvs_ray.actors.nodes import NO_TOKEN, RayNode, live_nodes, why_incompatible
from llenvs_ray.core.config import ClusterConfig
from llenvs_ray.runtimes.programs import which


async def problems_by_node(config: ClusterConfig, node_config: NodeConfig) -> list[tuple[str, str | None]]:
    tools = [name for name in ("criu", "runsc") if which(name)]

    async def examine(node: RayNode) -> tuple[str, str | None]:
        import ray

        manager = actor_on(node.id, NodeManager, WorkerEnv.with_variables(()))
        try:
            if not (problem := await why_incompatible(node, manager)):
                opened = await manager.open.remote(node_config)
                problem = opened if isinstance(opened, str) else await manager.why_no_tools.remote(tools)
                await manager.close.remote()
        except ray.exceptions.RayError:
            problem = "It left the cluster, or failed."
        return f"node {node.name}", problem

    cluster.connect(config, Path())
    try:
        return [
            ("token", None if cluster.has_token() else NO_TOKEN),
            *await asyncio.gather(*map(examine, live_nodes())),
        ]
    finally:
        cluster.disconnect()
