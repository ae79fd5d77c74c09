"""Stand-ins for containers and for Ray, for unit tests of the logic above them."""

import asyncio
from dataclasses import dataclass, replace

from llenvs_ray.actors.events import AttemptFinished, NodeJoined
from llenvs_ray.core.allocation import Resources
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.records import Grade, TaskKey, Turn
from llenvs_ray.core.states import NO_CHECKPOINT, SavedState
from llenvs_ray.env.request import AttemptResult, Request
from llenvs_ray.runtimes.base import Image
from llenvs_ray.sandbox.prepared_task import PreparedTask
from llenvs_ray.tasks.task import load_task


@dataclass(frozen=True)
class FakeRuntime:
    node: str = "driver"
    why_no_layers = why_no_memory = "it is a fake"


def prepared_task(folder, **params):
    return PreparedTask(FakeRuntime(), load_task(folder), Image("image"), EnvParams(**params))


def state_after(*outputs):
    """Build a state whose steps printed these outputs."""
    return SavedState.after_turns(TaskKey("t", ""), [Turn("cat", output, 0) for output in outputs], NO_CHECKPOINT)


@dataclass(frozen=True, kw_only=True)
class NamedRequest(Request):
    name: str = ""

    async def run(self, context):
        return AttemptResult(self.name)

    def failure(self, error, attempt):
        return f"{self.name}: {error.code} at attempt {attempt}"


class FakeWorkers:
    """Runs nothing. A test reads `running`, and reports what became of each attempt."""

    def __init__(self):
        self.running, self.cancelled, self.starts, self.stops = {}, [], 0, 0

    def start(self, emit, worker_count):
        self.emit, self.starts = emit, self.starts + 1
        asyncio.get_running_loop().call_soon(emit, [NodeJoined("node", Resources(4, 16_000), is_own=True)])

    def submit(self, node_id, assignments):
        self.running |= {assignment.request.name: assignment for assignment in assignments}

    def cancel(self, node_id, ticket):
        self.cancelled += [name for name, each in self.running.items() if each.ticket == ticket]

    def rescale(self):
        pass

    def report_load(self, running):
        pass

    async def stop(self):
        self.stops += 1

    async def settled(self):
        """Let the pool act on all that has happened, and return the names of the running requests."""
        for _ in range(5):
            await asyncio.sleep(0)
        return list(self.running)

    async def end(self, name, event=None, *arguments):
        """End an attempt with an event of that class, and by default with its name as the result."""
        ticket = self.running.pop(name).ticket
        self.emit([event(ticket, *arguments) if event else AttemptFinished(ticket, AttemptResult(name))])
        return await self.settled()


class FakeGrader:
    """Gives the listed grades in turn. A number stands for a grade with that reward."""

    keeps_artifacts = False

    def __init__(self, *grades, control_gets_reward=False, set_up_error=None):
        self._grades = [g if isinstance(g, Grade) else Grade(g, {"reward": g}, "copy") for g in grades]
        self._control, self._set_up_error, self.calls = control_gets_reward, set_up_error, []

    async def grade(self, number, *, run_tests, episode_continues, keep_artifacts):
        self.calls.append(("hidden" if episode_continues else "final", number))
        grade = self._grades.pop(0)
        return replace(grade, output=grade.output or "the output")

    async def control_gets_reward(self, number, *, episode_continues):
        self.calls.append(("control", number))
        return self._control

    async def set_up(self, number):
        self.calls.append(("set_up", number))
        if self._set_up_error:
            raise self._set_up_error
