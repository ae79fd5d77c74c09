"""Compares a trivial `env.step` with the same command under `podman exec`, `podman-hpc exec` and SWE-ReX."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import IMAGE, Result, plain, plain_start, removing, seconds, write_task
from llenvs_ray import Action, HarborAdapter
from llenvs_ray.runtimes.podman.command import podman, ulimit_options
from llenvs_ray.runtimes.podman.hpc import discover
from llenvs_ray.runtimes.programs import output_of

COMMAND = "echo hi"
ROUNDS, STEPS_PER_ROUND = 30, 20
BARE = (
    f"(began=${{EPOCHREALTIME/.}}; for _ in {{1..{STEPS_PER_ROUND}}}; do bash -c '{COMMAND}'; done >/dev/null; "
    "echo $((${EPOCHREALTIME/.} - began)))"
)
"""Prints the microseconds that a round's commands take without the engine, which no new shell can beat."""
SWE_REX = ("swe-rex==1.4.0", "aiohttp")


def measure(folder: Path) -> Iterator[Result]:
    with removing(plain_start()) as container:
        execute = partial(seconds, plain, "exec", container, "bash", "-c", COMMAND)
        for mode, target in (("independent_exec", 50), ("tmux_session", 20)):
            yield compare(folder, "podman", mode, "podman exec", target, execute)


def measure_swerex(folder: Path) -> Iterator[Result]:
    """Compare with SWE-ReX's local session, which is a shell on this machine and not in a container."""
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "-qq", *SWE_REX], check=True)
    command = [folder / "venv/bin/python", Path(__file__).with_name("swerex_steps.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as session:

        def execute() -> float:
            print(COMMAND, file=session.stdin, flush=True)
            took, output = session.stdout.readline().split()
            assert output == "hi"
            return float(took)

        yield compare(folder / "task", "podman", "tmux_session", "SWE-ReX", 10, execute)


def measure_hpc(folder: Path) -> Iterator[Result]:
    hpc = discover().podman
    output_of(podman("save", f"--output={folder}/image.tar", IMAGE))
    output_of(hpc("load", f"--input={folder}/image.tar"))
    container = output_of(
        hpc("run", "--detach", "--network=none", *ulimit_options(), IMAGE, "sleep", "infinity")
    ).strip()
    execute = partial(seconds, output_of, hpc("exec", container, "bash", "-c", COMMAND))
    try:
        for mode in ("independent_exec", "tmux_session"):
            yield compare(folder / "task", "podman-hpc", mode, "podman-hpc exec", 50, execute)
    finally:
        output_of(hpc("rm", "--force", "--time=0", container))


def compare(
    folder: Path, runtime: str, mode: str, baseline_name: str, target: int, execute: Callable[[], float]
) -> Result:
    """Time the engine's steps against a baseline. `execute` runs the baseline's command and returns its seconds."""
    settings = {"environment_type": runtime, "text_exec_mode": mode, "max_steps": ROUNDS * (STEPS_PER_ROUND + 1) + 1}
    steps, execs, bare = [], [], []
    with HarborAdapter().get_environment(dataset_path=write_task(folder), **settings) as env:
        state, _ = env.reset()
        for _ in range(ROUNDS):  # Alternate the two, so that both run under the same machine load.
            execs.append(execute())
            state = env.step(state, Action(text=BARE)).next_state
            bare.append(int(state.observation.state.text) / 1e6 / STEPS_PER_ROUND)
            for _ in range(STEPS_PER_ROUND):
                began = time.perf_counter()
                state = env.step(state, Action(text=COMMAND)).next_state
                steps.append(time.perf_counter() - began)
                assert state.observation.state.text == "hi"
    detail = (
        f"{median(steps) * 1e3:.1f} and {median(execs) * 1e3:.0f} ms (medians); the step takes "
        f"{median(steps) / median(bare):.1f} times a bare `bash -c` in its container, of {median(bare) * 1e3:.1f} ms"
    )
    return Result(f"{mode} step against {baseline_name}", detail, median(execs) / median(steps), target)
