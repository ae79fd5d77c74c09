"""Simulates a job: the engine's own scheduling and sampling choose rollouts, which run in no container."""

import random

from llenvs_ray.core.config import Job
from llenvs_ray.core.records import TaskKey, Turn
from llenvs_ray.core.rollouts import Rollout
from llenvs_ray.core.states import Checkpoint, Restore, SavedState
from llenvs_ray.dataset.tables import rollout_row
from llenvs_ray.sampling.branch_sampler import BranchSampler
from llenvs_ray.sampling.job_sampler import JobSampler, turn_to_repeat
from llenvs_ray.scheduler.queue import MAX_ATTEMPTS

CHECKPOINT = Checkpoint(Restore("replay", None))


def make_job(each=1, seed=0, **branch):
    sections = {"collect": {"trajectories_per_task": each}, "branch": branch}
    return Job(output="out", seed=seed, environment={"name": "set"}, policy={"type": "oracle"}, **sections)


def coin(spec, chance):
    """The same for one rollout, whenever it is played."""
    return float(random.Random(spec.rollout_id).random() < chance)


class World:
    """Plays a plan's rollouts in random order, and keeps what a dataset would."""

    def __init__(self, job, tasks=1, length=4, reward=lambda spec: 0.0, seed=0, failure_rate=0):
        self.job, self.length, self.reward, self.failure_rate = job, length, reward, failure_rate
        self.tasks = [TaskKey(f"t{number}", "") for number in range(tasks)]
        self.rng, self.states, self.turns, self.finished = random.Random(seed), [], {}, []

    def prefixes(self, ids):
        return {name: list(self.turns[name]) for name in ids}

    def first_turns(self, ids):
        return {r.spec.rollout_id: r.turns[0] for r in self.finished if r.spec.rollout_id in ids and r.turns}

    def open(self):
        self.studies, rows = BranchSampler(self.job), [rollout_row(rollout) for rollout in self.finished]
        self.n_rollouts = len(rows)
        self.earlier_collections = {row["rollout_id"] for row in rows if row["kind"] == "collect"}
        for state in self.states:
            self.studies.add_state(state)
        for row in self.rng.sample(rows, len(rows)):
            self.studies.add_rollout(row)
        return JobSampler(self.job, self.tasks, self)

    def run(self, slots=4, moves=10**9):
        plan, running = self.open(), []
        for task in plan.unfinished_tasks():
            plan.open(task)
        while not plan.done and (moves := moves - 1) >= 0:
            running += plan.take(slots - len(running))
            assignment = self.rng.choice(running)
            if self.move(plan, assignment):
                running.remove(assignment)
        return plan

    def table(self, name):
        return self.studies.tables()[name].to_pylist()

    def move(self, plan, assignment):
        spec, last = assignment.spec, assignment.start
        if spec.state:
            assert assignment.prefix == tuple(self.turns[spec.state.rollout_id][: spec.state.step])
        failed, step = self.rng.random() < self.failure_rate, last.step + 1 if last else 0
        turn = turn_to_repeat(assignment) or Turn(str(self.rng.random()), "", 0)
        if failed or spec.state or step == self.length:
            assert assignment.attempt <= MAX_ATTEMPTS
            if plan.finish(spec.rollout_id, retry=failed):
                outcome = {"error": "actor_lost"} if failed else {"reward": self.reward(spec), "turns": (turn,)}
                self.finished.append(rollout := Rollout(spec, "submitted", first_step=max(step - 1, 0), **outcome))
                self.studies.add_rollout(rollout_row(rollout))
                plan.stored(rollout)
            return True
        state = SavedState(f"{spec.rollout_id}-{step}", spec.task, spec.rollout_id, step, None, CHECKPOINT)
        self.states.append(state)
        self.turns.setdefault(spec.rollout_id, []).extend([turn] if step else [])
        self.studies.add_state(state)
        plan.saved(state, turn if step else None)
        return False


def adaptive_sampling(states, seed):
    """The mean rollouts for a state, the share of intervals that hold the truth, and the widest of them.

    The target is the width of Clopper-Pearson's interval for 128 of 256. Values are 0.02, 0.98 and uniform, as 2:2:1.
    """
    rng, job = random.Random(seed), make_job(seed=seed, rollouts_per_state=4096, target_width=0.1257)
    truths = [(0.02, 0.98, 0.02, 0.98, rng.random())[number % 5] for number in range(states)]
    world = World(job, states, 1, lambda spec: coin(spec, truths[int(spec.task.name[1:])]))
    world.run()
    rows = world.table("values")
    covered = sum(row["ci_low"] <= truths[int(row["task_name"][1:])] <= row["ci_high"] for row in rows)
    return sum(row["n"] for row in rows) / states, covered / states, max(r["ci_high"] - r["ci_low"] for r in rows)
