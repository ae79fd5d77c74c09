"""Asks the oracle policy for its actions, without a container."""

from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.policy_config import OracleConfig
from llenvs_ray.core.records import Turn
from llenvs_ray.env.policy import PolicyInput
from llenvs_ray.policies.oracle import OraclePolicy
from llenvs_ray.tasks.task import load_task


async def oracle_actions(folder, mode, noise=0, seed=0):
    policy, task, turns = OraclePolicy(OracleConfig(type="oracle", noise=noise)), load_task(folder), []
    while not turns or turns[-1].action != "SUBMIT":
        decision = await policy.act(PolicyInput(task, EnvParams(text_exec_mode=mode), turns, 0, seed + len(turns)))
        turns.append(Turn(decision.action, "", 0))
    return [turn.action for turn in turns[:-1]]
