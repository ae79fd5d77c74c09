"""Measures how soon a `TrajectoryRunner` batch reaches its first model request, with new workers and with warm ones."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from support.model_server import ModelServer

from benchmarks.common import Result, write_task
from llenvs_ray import Action, HarborAdapter, State, TrajectoryRunner

ROUNDS = 7


def measure(folder: Path) -> Iterator[Result]:
    """The baseline is a new runner's first batch on a Ray that is already up, which has only its workers to start."""
    params = {"state_capture_mode": "auto", "snapshot_artifact_root": folder / "snapshots"}
    with (
        ModelServer() as model,
        HarborAdapter().get_environment(dataset_path=write_task(folder / "task"), **params) as env,
    ):
        state = env.step(env.reset()[0], Action(text="echo hi >/file")).next_state
        with TrajectoryRunner(env, model.policy) as holds_ray:
            with_ray, second = until_request(holds_ray, model, state), [until_request(holds_ray, model, state)]
            first = []
            for _ in range(ROUNDS):
                with TrajectoryRunner(env, model.policy) as runner:
                    first.append(until_request(runner, model, state))
                    second.append(until_request(runner, model, state))
    detail = f"second {median(second) * 1e3:.0f} ms (at most {max(second) * 1e3:.0f}), first {median(first):.2f} s"
    detail += f", and {with_ray:.1f} s with Ray's start"
    yield Result("A runner's second batch, against its first", detail, median(first) / median(second), 10)


def until_request(runner: TrajectoryRunner, model: ModelServer, state: State) -> float:
    """Run a batch of one rollout, and return the seconds until the model was asked."""
    asked = []
    model.respond = lambda _: asked.append(time.perf_counter()) or "SUBMIT"
    began = time.perf_counter()
    assert runner.run_batch_from_states([state])[0].reward == 1
    return asked[0] - began
