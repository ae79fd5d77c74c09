"""A job's nodes, as they join and leave. The driver's own uses the driver's runtimes, and any other an agent's."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from llenvs_ray.actors import cluster
from llenvs_ray.actors.agent import Agent, Order, Setting
from llenvs_ray.actors.calls import actor_on, aside, kill
from llenvs_ray.actors.crew import Crew
from llenvs_ray.actors.messages import Emit, Event, Fatal, Joined, Left, Notice, Work, failure
from llenvs_ray.actors.metrics import Metrics
from llenvs_ray.actors.nodes import NO_TOKEN, Node, live_nodes, why_unfit
from llenvs_ray.actors.parcels import Packer
from llenvs_ray.core.allocation import Resources, node_name, own_resources
from llenvs_ray.core.config import ClusterConfig
from llenvs_ray.core.errors import LlenvsError, MachineError, NodeLostError
from llenvs_ray.runtimes.base import Runtime

SLOTS_PER_ACTOR = 16
"""An actor costs far more than a container, and spends most of its time waiting."""
_LOOK_SECONDS = 2
_CLOSE_SECONDS, _HEAD_SECONDS = 30, 10
_TRIES_PER_NODE = 3


class RayPool:
    def __init__(
        self,
        runtimes: Mapping[str, Runtime],
        setting: Setting,
        order: Order,
        actors_for: Callable[[Resources, Sequence[Resources]], int],
        emit: Emit,
    ) -> None:
        """`actors_for` says how many a node gets, among all nodes."""
        self._runtimes, self._setting, self._order, self._actors_for = runtimes, setting, order, actors_for
        self._emit_plainly = emit
        self._metrics: Metrics | None = None
        self._nodes: list[Node] = []
        self._has_head = True
        self._packer = Packer()
        self._crews: dict[str, Crew] = {}
        self._shared: dict[str, asyncio.Task[None]] = {}

    def submit(self, node_id: str, works: Sequence[Work]) -> None:
        if crew := self._crews.get(node_id):
            crew.submit(works)
        else:  # The news of its leaving is still on its way.
            self._emit(_lost(works))

    def show_running(self, count: int) -> None:
        if self._metrics:
            self._metrics.running.set(count)

    @asynccontextmanager
    async def running(self, config: ClusterConfig) -> AsyncIterator[None]:
        """Ray starts in the background."""
        folder = next(iter(self._runtimes.values())).short_folder
        connecting = asyncio.create_task(asyncio.to_thread(cluster.connect, config, folder))
        keeping = asyncio.create_task(self._keep(config, connecting))
        try:
            yield
        finally:
            for task in (keeping, *self._shared.values()):
                task.cancel()
            started, *_ = await asyncio.gather(connecting, keeping, *self._shared.values(), return_exceptions=True)
            if started is not False:
                cluster.disconnect()

    def _emit(self, events: Sequence[Event]) -> None:
        if self._metrics:
            self._metrics.count(events)
        self._emit_plainly(events)

    async def _keep(self, config: ClusterConfig, connecting: asyncio.Task[bool]) -> None:
        watching = None
        try:
            await asyncio.shield(connecting)
            import ray

            self._metrics = Metrics()
            watching = asyncio.create_task(self._watch_head(ray.get_runtime_context().gcs_address))
            if config.address or config.folder:
                self._emit([] if cluster.has_token() else [Notice(NO_TOKEN)])
                await self._follow()
            else:
                self._nodes = [Node(ray.get_runtime_context().get_node_id(), node_name(), own_resources(), is_own=True)]
                await self._serve(self._nodes[0], None)
        except LlenvsError as error:
            self._emit([Fatal(error)])
        except Exception as error:
            self._emit([Fatal(MachineError(f"An actor failed: {error}"))])
        finally:
            if watching:
                watching.cancel()

    async def _watch_head(self, address: str) -> None:
        misses = 0  # Looks are counted and not timed, so that a suspension of this process is no silence.
        while misses * _LOOK_SECONDS < _HEAD_SECONDS:
            await asyncio.sleep(_LOOK_SECONDS)
            misses = misses + 1 if await aside(lambda: cluster.why_unreachable(address)) else 0
        self._has_head, self._nodes = False, []
        self._emit(
            [Fatal(MachineError(f"Ray's head at {address} is gone. Stored rows are intact; run the job again."))]
        )

    async def _follow(self) -> None:
        """No work starts until the nodes that are there from the start are known to be alike."""
        self._nodes = await aside(live_nodes)
        agents = {node: actor_on(node.id, Agent, self._setting) for node in self._nodes if not node.is_own}
        if problems := [why for why in await asyncio.gather(*map(why_unfit, agents, agents.values())) if why]:
            raise MachineError("\n".join(problems[:10]))
        serving: dict[Node, asyncio.Task[None]] = {}
        try:
            while True:
                for node in set(self._nodes) - serving.keys():
                    serve = self._serve(node, None) if node.is_own else self._serve_other(node, agents.pop(node, None))
                    serving[node] = asyncio.create_task(serve)
                if not (active := [task for task in serving.values() if not task.done()]):
                    raise MachineError("No node of the cluster can run containers. Add one, and run the job again.")
                await asyncio.wait(active, timeout=_LOOK_SECONDS, return_when="FIRST_EXCEPTION")
                self._nodes = await aside(live_nodes)
                for task in filter(asyncio.Task.done, serving.values()):
                    task.result()
        finally:
            for task in serving.values():
                task.cancel()
            await asyncio.gather(*serving.values(), return_exceptions=True)

    async def _serve_other(self, node: Node, agent: Any) -> None:
        """Its failure is no failure of the job's."""
        import ray

        for _ in range(_TRIES_PER_NODE):
            agent = agent or actor_on(node.id, Agent, self._setting)
            try:
                if why := await why_unfit(node, agent):
                    self._emit([Notice(f"{why} It is left out.")])
                    return
                await self._serve(node, agent)
            except MachineError as error:
                self._emit([Notice(f"Node {node.name} is left out. {error}")])
            except ray.exceptions.RayError:
                self._emit([Notice(f"Node {node.name} was lost. Its rollouts go to the others.")])
            finally:
                with suppress(ray.exceptions.RayError, TimeoutError):
                    await asyncio.wait_for(agent.close.remote(), _CLOSE_SECONDS if node in self._nodes else 0)
                await kill(agent)
                agent = None
            await asyncio.sleep(_LOOK_SECONDS)
            if node not in self._nodes:
                return

    async def _serve(self, node: Node, agent: Any) -> None:
        """Only ends by an exception."""
        runtimes = await agent.open.remote(self._order) if agent else self._runtimes
        if isinstance(runtimes, str):
            raise MachineError(runtimes)
        reap, before = (agent.reap.remote, self._share_images) if agent else (self._reap, _nothing)
        crew = Crew(node.id, node.name, self._setting, runtimes, reap, before, self._emit, self._packer)
        self._crews[node.id] = crew
        crew.hire(self._actors_for(node.resources, [each.resources for each in self._nodes]))
        self._number_seats()
        self._emit([Joined(node.id, node.resources)])
        watching = [asyncio.ensure_future(work) for work in (crew.work(), *([agent.live.remote()] if agent else []))]
        try:
            await asyncio.gather(*watching)
        except Exception:
            if agent:
                del self._crews[node.id]
                self._number_seats()
                self._emit([Left(node.id), *_lost(crew.unfinished)])
            raise
        finally:
            for task in watching:
                task.cancel()
            await crew.dismiss(gently=node.id in self._crews and self._has_head)

    def _number_seats(self) -> None:
        seats = [seat for crew in self._crews.values() for seat in crew.seats]
        for number, seat in enumerate(seats):
            seat.place = number, len(seats)

    async def _reap(self, owner: str) -> None:
        for runtime in self._runtimes.values():
            await runtime.reap(owner)

    async def _share_images(self, works: Sequence[Work]) -> None:
        for work in works:
            for image_id in work.prepared.image_ids:
                if image_id not in self._shared:
                    runtime = self._runtimes[work.prepared.params.environment_type]
                    self._shared[image_id] = asyncio.create_task(runtime.share(image_id))
                await asyncio.shield(self._shared[image_id])


async def _nothing(works: Sequence[Work]) -> None:
    pass


def _lost(works: Sequence[Work]) -> list[Event]:
    return [failure(work.spec, NodeLostError("Its node left the cluster, or failed."), work.attempt) for work in works]
