"""Measures what snapshots cost: the bytes stored, a save with no change, and the time of a rollout and of a job."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import Result, open_episode, plain, plain_start, removing, run_job, seconds, write_task
from benchmarks.scripted_model import ScriptedModel
from benchmarks.workload import TRAJECTORY
from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.policy_config import OpenAIConfig
from llenvs_ray.core.rollouts import RolloutSpec
from llenvs_ray.core.states import SavedState
from llenvs_ray.env.episode import Episode, SaveOptions
from llenvs_ray.env.policy import Decision
from llenvs_ray.env.request import AttemptContext
from llenvs_ray.env.rollout import RolloutRequest, RolloutSettings
from llenvs_ray.policies.registry import PolicyCache
from llenvs_ray.restore.store import SnapshotStore
from llenvs_ray.runtimes.base import Runtime
from llenvs_ray.runtimes.registry import open_runtime
from llenvs_ray.sandbox.prepared_task import prepare_task
from llenvs_ray.tasks.task import load_task

ROUNDS = 30
MANY_FILES = "mkdir /many; cd /many; mkdir {1..5000}; for d in *; do for f in {1..20}; do echo $d $f >$d/$f; done; done"


def measure(folder: Path) -> Iterator[Result]:
    task = write_task(folder / "task")
    (store := SnapshotStore(folder / "store")).blobs.folder.mkdir()
    with open_runtime() as runtime:
        yield from asyncio.run(light_steps(runtime, task, store))
        yield asyncio.run(after_many_files(runtime, task, store))
        yield asyncio.run(behind_a_model(runtime, task, store))
    short, long = (seconds(branch_all, task, folder, steps) for steps in (20, 40))
    detail = f"20 steps {short:.1f} s, 40 steps {long:.1f} s"
    yield Result("Doubling a trajectory", detail, long / short, 2.3, higher_is_better=False)


def branch_all(task: Path, folder: Path, steps: int) -> None:
    """Run a job that branches from every state of one trajectory with this many steps."""
    job = {
        "output": f"out-{steps}",
        "environment": {"params": {"dataset_path": str(task), "max_steps": 50}},
        "policy": {"type": "scripted", "commands": [f"seq 300000 | sort | cksum >/tmp/{n}" for n in range(steps)]},
        "branch": {"rollouts_per_state": 4, "policy": {"type": "scripted", "commands": ["ls /tmp"]}},
        "cluster": {"max_containers": 4},
    }
    run_job(job, folder)


async def light_steps(runtime: Runtime, task: Path, store: SnapshotStore) -> list[Result]:
    """Measure the bytes stored for small changes on top of 100 MB, and the time to save after a read-only step."""
    live = await open_episode(runtime, task)
    for command in [*TRAJECTORY[:2], *(f"echo {n} >>/app/notes; touch /app/data/new{n}" for n in range(20))]:
        await live.step(Decision(command))
        checkpoint = await live.checkpoint(store, "snapshot_fs")
    stored = sum(path.stat().st_size for path in store.blobs.folder.iterdir()) / 1e6
    saves, execs = [], []
    with removing(plain_start()) as container:
        for _ in range(ROUNDS):
            execs.append(seconds(plain, "exec", container, "true"))
            await live.step(Decision("cat /app/notes"))
            began = time.perf_counter()
            assert (await live.checkpoint(store, "snapshot_fs")).snapshot_id == checkpoint.snapshot_id
            saves.append(time.perf_counter() - began)
    await live.sandbox.close()
    detail = f"its save {median(saves) * 1e3:.1f} ms, podman exec {median(execs) * 1e3:.0f} ms (medians)"
    return [
        Result(
            "Stored for 100 MB and 20 light steps", "in 5,000 files", stored, 120, higher_is_better=False, unit=" MB"
        ),
        Result("A step that changed nothing", detail, median(saves) / median(execs), 0.2, higher_is_better=False),
    ]


async def after_many_files(runtime: Runtime, task: Path, store: SnapshotStore) -> Result:
    """Time the save after a read-only step, by turns after 100,000 files and after none."""
    empty, full = await open_episode(runtime, task), await open_episode(runtime, task)
    assert (await full.step(Decision(MANY_FILES))).exit_code == 0
    saves: dict[Episode, list[float]] = {empty: [], full: []}
    snapshots = {live: (await live.checkpoint(store, "snapshot_fs")).snapshot_id for live in saves}
    for live in [empty, full] * ROUNDS:
        await live.step(Decision("ls /"))
        began = time.perf_counter()
        checkpoint = await live.checkpoint(store, "snapshot_fs")
        saves[live].append(time.perf_counter() - began)
        assert checkpoint.is_snapshot and checkpoint.snapshot_id == snapshots[live]
    for live in saves:
        await live.sandbox.close()
    many, none = median(saves[full]), median(saves[empty])
    detail = f"{many * 1e3:.1f} ms, and {none * 1e3:.1f} ms after none (medians)"
    return Result("A save that changed nothing, after 100,000 files", detail, many / none, 2, higher_is_better=False)


async def behind_a_model(runtime: Runtime, task: Path, store: SnapshotStore) -> Result:
    """Play the main job's trajectory with a model of 1 s a step, once with every state saved and once with none."""
    prepared, policies = await prepare_task(runtime, load_task(task), EnvParams()), PolicyCache()

    async def play(model: ScriptedModel, save: SaveOptions | None) -> float:
        states: list[SavedState] = []
        settings = RolloutSettings(policy=OpenAIConfig(**model.policy), save=save)
        spec = RolloutSpec("rollout", prepared.task.key, "model", 0)
        context = AttemptContext(1, "node", policies.for_rollout, states.append, on_tokens=lambda _: None, notify=print)
        rollout = (await RolloutRequest(prepared=prepared, spec=spec, settings=settings).run(context)).value
        snapshots = sum(state.checkpoint.is_snapshot for state in states)
        assert (rollout.reward, snapshots) == (1, len(TRAJECTORY) + 1 if save else 0)
        return rollout.seconds

    with ScriptedModel(TRAJECTORY) as model:
        saved, unsaved = await play(model, SaveOptions(store, "auto")), await play(model, None)
    detail = f"{saved:.2f} s, and {unsaved:.2f} s with none"
    return Result(
        "A model of 1 s a step, with every state saved", detail, saved / unsaved, 1.05, higher_is_better=False
    )
