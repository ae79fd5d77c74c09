"""Policies, agents and a factory of environments, as a user writes them."""

import asyncio
import os
import uuid

from harbor.agents.base import BaseAgent
from harbor.models.trial.paths import TrialPaths

from llenvs_ray import PodmanEnvironment


class Counter:
    def __init__(self, upto):
        self.upto = upto

    def act(self, state, memory):
        if "explode" in state.observation.prompt:
            raise KeyError("no such plan")
        memory["count"] = memory.get("count", 0) + 1
        return f"echo {memory['count']} >>/counted" if memory["count"] <= self.upto else "SUBMIT"


class Finisher(BaseAgent):
    @staticmethod
    def name():
        return "finisher"

    def version(self):
        return "1"

    async def setup(self, environment):
        await environment.exec("touch /set-up")

    async def run(self, instruction, environment, context):
        if "explode" in instruction:
            raise KeyError("no such plan")
        await asyncio.gather(
            environment.exec("until [ -e /go ]; do sleep .05; done; echo $WORD >>/counted"),
            environment.exec("touch /go; echo log >/logs/agent/own.txt"),
        )
        context.n_input_tokens, context.n_output_tokens = 30, 4
        if "dawdle" in instruction:
            await environment.exec("sleep 900; echo late >>/counted")


def harbor_environment(task, create=PodmanEnvironment):
    name = uuid.uuid4().hex
    paths = TrialPaths(trial_dir=task.paths.task_dir.parent / "trials" / name)
    paths.mkdir()
    environment = create(
        environment_dir=task.paths.environment_dir,
        environment_name=task.name,
        session_id=name,
        trial_paths=paths,
        task_env_config=task.config.environment,
    )
    environment.trial_paths = paths
    return environment


def environment_that_logs_its_stop(task):
    class Logging(PodmanEnvironment):
        async def stop(self, delete):
            await super().stop(delete)
            with open(os.environ["STOP_LOG"], "a") as log:
                print("stopped", file=log)

    return harbor_environment(task, Logging)
