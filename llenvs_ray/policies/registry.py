"""Policies by their `type`."""

from llenvs_ray.core.config import OpenAIConfig, OracleConfig, PolicyConfig, ScriptedConfig
from llenvs_ray.policies.base import Policy
from llenvs_ray.policies.oracle import OraclePolicy
from llenvs_ray.policies.scripted import ScriptedPolicy


def make_policy(config: PolicyConfig) -> Policy:
    match config:
        case ScriptedConfig():
            return ScriptedPolicy(config)
        case OracleConfig():
            return OraclePolicy(config)
        case OpenAIConfig():
            from llenvs_ray.policies.openai import OpenAIPolicy  # Its client is slow to import.

            return OpenAIPolicy(config)
