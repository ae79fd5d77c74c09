"""Measures how busy 32 container slots stay when model latency has a heavy tail, and compares that with lockstep."""

import asyncio
import itertools
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import pyarrow.dataset
from support.model_server import ModelServer, steps_taken

from benchmarks.common import Result, open_episode, run_job, seconds, write_task
from llenvs_ray.api.sharing import shared_runtime
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.policy_config import OpenAIConfig
from llenvs_ray.env.episode import Episode
from llenvs_ray.env.policy import PolicyInput
from llenvs_ray.policies.registry import PolicyCache

CONTAINERS, ROLLOUTS, STEPS = 32, 192, 8
_draw = random.Random(0).lognormvariate
LATENCIES = [[_draw(0, 1) for _ in range(STEPS)] for _ in range(ROLLOUTS)]


class SlowModel(ModelServer):
    """Gives each new conversation the next row of `LATENCIES`.

    Its commands contain the row's number, to identify it later.
    """

    def __init__(self) -> None:
        super().__init__()
        self.spans: list[tuple[float, float, int]] = []
        self._rows, self.respond = itertools.count(), self._think

    def _think(self, request: dict) -> str:
        step, began = steps_taken(request), time.time()
        row = int(request["messages"][2]["content"].split()[1]) if step else next(self._rows)
        time.sleep(LATENCIES[row][step])
        self.spans.append((began, time.time(), step))
        return "SUBMIT" if step == STEPS - 1 else f"echo {row}"


def measure(folder: Path) -> Iterator[Result]:
    task = write_task(folder / "task")
    with SlowModel() as model, ThreadPoolExecutor() as pool:
        running, counts = pool.submit(seconds, engine, task, folder, model), {}
        while not wait([running], 0.2).done:
            counts[time.time()] = live_containers()
        engine_seconds = running.result()
    assert pyarrow.dataset.dataset(folder / "out/rollouts").to_table()["reward"].to_pylist() == [1] * (ROLLOUTS + 1)
    # There is queued work from when the state's snapshot is written until the last rollout has begun.
    first = min(path.stat().st_mtime for path in folder.glob("out/snapshots/*.json"))
    last = max(began for began, _, step in model.spans if step == 0)
    busy = fmean(count for moment, count in counts.items() if first <= moment <= last)
    mean_requests = sum(min(ended, last) - began for began, ended, _ in model.spans if began < last) / (last - first)
    detail = f"over {last - first:.0f} s of queued work; {mean_requests / CONTAINERS:.1%} with a request at the model"
    yield Result("Slots whose container runs", detail, 100 * busy / CONTAINERS, 90, unit="%")
    with SlowModel() as model:
        baseline = seconds(asyncio.run, lockstep(task, model))
    yield Result(
        "Against lockstep", f"engine {engine_seconds:.0f} s; lockstep {baseline:.0f} s", baseline / engine_seconds, 1
    )


def live_containers() -> int:
    """Count containers by their idle first process, so that one that is being created or removed does not count."""
    count = 0
    for name in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            count += b"(llenvs-ray-idle) S" in name.read_bytes()
    return count


def engine(task: Path, folder: Path, model: SlowModel) -> None:
    job = {
        "output": "out",
        "environment": {"params": {"dataset_path": str(task)}},
        "policy": {"type": "scripted", "commands": []},
        "branch": {"rollouts_per_state": ROLLOUTS, "policy": model.policy},
        "cluster": {"max_containers": CONTAINERS},
    }
    run_job(job, folder)


async def lockstep(task: Path, model: SlowModel) -> None:
    """Run the engine's own episodes and policy in batches, whose rollouts all take each step together."""
    policy = PolicyCache().for_rollout(OpenAIConfig(**model.policy))

    async def step(episode: Episode) -> None:
        prepared = episode.sandbox.prepared
        await episode.step(await policy.act(PolicyInput(prepared.task, prepared.params, episode.turns, 0, 0)))

    async def finish(episode: Episode) -> None:
        assert (await episode.grade()).reward == 1
        await episode.sandbox.close()

    with shared_runtime(EnvParams()) as runtime:
        for _ in range(ROLLOUTS // CONTAINERS):
            batch = await asyncio.gather(*(open_episode(runtime, task) for _ in range(CONTAINERS)))
            for work in (*[step] * STEPS, finish):
                await asyncio.gather(*map(work, batch))
