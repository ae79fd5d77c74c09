"""Policies by their `type`."""

import asyncio
from contextlib import aclosing

from llenvs_ray.core.policy_config import (
    HarborAgentConfig,
    ModelConfig,
    OpenAIConfig,
    OracleConfig,
    PolicyConfig,
    PythonConfig,
    ScriptedConfig,
    TerminusConfig,
)
from llenvs_ray.env.policy import Policy
from llenvs_ray.policies.harbor_agent import HarborAgentPolicy, check_agent
from llenvs_ray.policies.model.client import ModelClient
from llenvs_ray.policies.openai import OpenAIPolicy
from llenvs_ray.policies.oracle import OraclePolicy
from llenvs_ray.policies.python import PythonPolicy, load_class
from llenvs_ray.policies.scripted import ScriptedPolicy
from llenvs_ray.policies.terminus.policy import TerminusPolicy


class Policies:
    """Those of one actor, which has its share of each model's concurrency."""

    def __init__(self) -> None:
        self._number, self._count = 0, 1
        self._shared: dict[str, Policy] = {}
        self._clients: list[tuple[ModelConfig, ModelClient]] = []

    def take_place(self, number: int, count: int) -> None:
        """The actor is `number` of `count`, which changes as nodes come and go."""
        self._number, self._count = number, count
        for config, client in self._clients:
            client.limit_to(self._share(config))

    def for_rollout(self, config: PolicyConfig) -> Policy:
        match config:
            case PythonConfig():
                return PythonPolicy(config)
            case HarborAgentConfig():
                return HarborAgentPolicy(config)
        if (key := config.model_dump_json()) not in self._shared:
            self._shared[key] = self._make(config)
        return self._shared[key]

    def _make(self, config: ScriptedConfig | OracleConfig | OpenAIConfig | TerminusConfig) -> Policy:
        match config:
            case ScriptedConfig():
                return ScriptedPolicy(config)
            case OracleConfig():
                return OraclePolicy(config)
        self._clients.append((config, client := ModelClient(config, self._share(config))))
        return OpenAIPolicy(config, client) if isinstance(config, OpenAIConfig) else TerminusPolicy(config, client)

    def _share(self, config: ModelConfig) -> int | None:
        return config.max_concurrency and max(len(range(self._number, config.max_concurrency, self._count)), 1)


async def check_policy(config: PolicyConfig) -> None:
    """Raise `JobError` for one that cannot work, without waiting for an image or a container."""
    match config:
        case PythonConfig():
            await asyncio.to_thread(load_class, config)
        case HarborAgentConfig():
            await asyncio.to_thread(check_agent, config)
        case ModelConfig():
            async with aclosing(ModelClient(config)) as client:
                for endpoint in client.endpoints:
                    await endpoint.check()
