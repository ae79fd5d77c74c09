"""The service: how soon a group starts, what a step costs, many callers at once, and its memory over a long run."""

import asyncio
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import duckdb
from support.model_server import ModelServer
from support.service import Service

from benchmarks import nothing
from benchmarks.common import Result, plain, plain_start, removing, seconds, write_task
from benchmarks.scale import kilobytes
from llenvs_ray import Action, HarborAdapter
from llenvs_ray_client import AsyncClient, Client

GROUP, ROUNDS, STEPS_PER_ROUND, CALLERS = 8, 20, 10, 200


def measure(folder: Path) -> Iterator[Result]:
    task, params = write_task(folder / "t"), {"max_steps": ROUNDS * STEPS_PER_ROUND + 1}
    with (
        ModelServer() as model,
        Service(folder, task, model.policy, params, cluster={"max_containers": GROUP}) as service,
    ):
        yield _first_request(service.client, model)
        for mode in ("auto", None):
            yield _step(
                service.client,
                task,
                params | ({"state_capture_mode": mode, "snapshot_artifact_root": folder / "s"} if mode else {}),
            )
        took, results = time.perf_counter(), asyncio.run(_many_callers(service.output))
        took = time.perf_counter() - took
    stored = duckdb.sql(f"select rollout_id from '{service.output}/rollouts/*.parquet' where reward = 1").fetchall()
    n_whole = sum(stored.count((rollout_id,)) == 1 for rollout_id in results)
    yield Result(
        "Callers at once whose rollout is right and stored once", f"in {took:.0f} s", n_whole, CALLERS, unit=""
    )


def _first_request(client: Client, model: ModelServer) -> Result:
    (parent,) = client.rollouts(task="t", policy={"type": "scripted", "commands": ["echo a >/a"]})
    arrivals, firsts, lasts, execs, all_arrived = [], [], [], [], threading.Barrier(GROUP)

    def respond(_: object) -> str:
        arrivals.append(time.perf_counter())
        all_arrived.wait(60)
        return "SUBMIT"

    model.respond = respond
    with removing(plain_start()) as container:
        for _ in range(ROUNDS + 1):
            arrivals.clear()
            time.sleep(0.5)  # The last group's containers are cleared away.
            execs.append(seconds(plain, "exec", container, "true"))
            began = time.perf_counter()
            assert {each.reward for each in client.rollouts(state_id=parent.state_ids[1], n=GROUP)} == {1}
            firsts.append(min(arrivals) - began)
            lasts.append(max(arrivals) - began)
    first, last, execute = (median(each[1:]) for each in (firsts, lasts, execs))
    detail = f"{first * 1e3:.0f} and {execute * 1e3:.0f} ms; the eighth request came after {last * 1e3:.0f} ms"
    return Result("A warm group's first model request, against podman exec", detail, first / execute, 1, False)


def _step(client: Client, task: Path, params: dict[str, object]) -> Result:
    saves, local, served = "state_capture_mode" in params, [], []
    with (
        HarborAdapter().get_environment(dataset_path=task, **params) as env,
        client.episode(task="t", save_states=saves) as episode,
    ):
        state, _ = env.reset()
        for _ in range(ROUNDS):
            for _ in range(STEPS_PER_ROUND):
                began = time.perf_counter()
                state = env.step(state, Action(text="echo hi")).next_state
                local.append(time.perf_counter() - began)
            served += [seconds(episode.reply, "echo hi") for _ in range(STEPS_PER_ROUND)]
            assert episode.messages[-1]["content"] == state.observation.state.text == "hi"
    detail = f"{median(served) * 1e3:.1f} and {median(local) * 1e3:.1f} ms"
    name = f"A step through the service, against a local one, {'with' if saves else 'without'} saved states"
    return Result(name, detail, median(served) / median(local), 3, False)


async def _many_callers(output: Path) -> list[str]:
    async def play(number: int) -> str:
        async with AsyncClient.from_folder(output) as client, client.episode(task="t") as episode:
            await episode.reply(f"echo {number} >/own")
            await episode.reply("cat /own")
            assert episode.messages[-1]["content"] == str(number)
            await episode.reply("SUBMIT")
        assert episode.rollout
        return episode.rollout.rollout_id

    return await asyncio.gather(*map(play, range(CALLERS)))


def measure_memory(folder: Path, size: int = 100_000) -> Iterator[Result]:
    """The runtime starts no containers, as in `million`. All else is real, and the limits are the default ones."""
    params = {"environment_type": nothing.NAME, "verify_factory": "benchmarks.nothing:Coin"}
    policy = {"type": "scripted", "commands": [f"echo {step}" for step in range(5)]}
    service = Service(folder, write_task(folder / "t"), policy, params, cluster={"max_containers": 32})
    program = [sys.executable, "-c", "import sys, benchmarks.nothing as n; del sys.argv[1]; n.main()"]
    service.serve(prefix=program)
    threading.Thread(target=service.process.stdout.read, daemon=True).start()
    client, samples, began = service.client, list[tuple[int, int]](), time.perf_counter()

    def play(number: int) -> None:
        parents = client.rollouts(task="t", n=GROUP, revision=f"step-{number // 8}")
        branches = client.rollouts(state_id=parents[0].state_ids[1], n=GROUP, revision=f"step-{number // 8}")
        assert {each.status for each in parents + branches} == {"ok"}
        samples.append((2 * GROUP * number, kilobytes(service.process.pid, "status", "VmRSS")))

    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(play, range(size // GROUP // 2)))
    finally:
        service.process.terminate()
        service.process.wait()
    took, query = (
        time.perf_counter() - began,
        "select count(*), count(distinct rollout_id) from '{}/rollouts/*.parquet'",
    )
    assert duckdb.sql(query.format(service.output)).fetchall() == [(len(samples) * 2 * GROUP,) * 2]
    early, whole = max(kb for n, kb in samples if n <= size // 10), max(kb for _, kb in samples)
    restart = seconds(lambda: service.serve(prefix=program))
    service.stop()
    detail = f"{early / 1e3:.0f} and {whole / 1e3:.0f} MB; {size / took:.0f} rollouts a second"
    detail += f"; a restart takes {restart:.0f} s"
    yield Result(
        f"The service's peak memory over {size:,} rollouts, against the first tenth", detail, whole / early, 1.1, False
    )
