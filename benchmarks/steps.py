"""A trivial `env.step` against one `podman exec` of the same command."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import Result, plain, plain_start, removing, seconds, write_task
from llenvs_ray import Action, HarborAdapter

COMMAND = "echo hi"
ROUNDS, STEPS_PER_ROUND = 30, 20


def measure(folder: Path) -> Iterator[Result]:
    task = write_task(folder)
    for mode, target in (("independent_exec", 25), ("tmux_session", 10)):
        settings = {"dataset_path": task, "text_exec_mode": mode, "max_steps": ROUNDS * STEPS_PER_ROUND + 1}
        steps, execs = [], []
        with HarborAdapter().get_environment(**settings) as env, removing(plain_start()) as container:
            state, _ = env.reset()
            for _ in range(ROUNDS):  # In turns, so that both meet the same machine.
                execs.append(seconds(plain, "exec", container, "bash", "-c", COMMAND))
                for _ in range(STEPS_PER_ROUND):
                    began = time.perf_counter()
                    state = env.step(state, Action(text=COMMAND)).next_state
                    steps.append(time.perf_counter() - began)
                    assert state.observation.state.text == "hi"
        detail = f"step {median(steps) * 1e3:.1f} ms, podman exec {median(execs) * 1e3:.0f} ms (medians)"
        yield Result(f"Step in {mode}", detail, median(execs) / median(steps), target)
