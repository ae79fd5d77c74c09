"""Plays a list of commands from the first, wherever its rollout starts, and then submits."""

import asyncio

from llenvs_ray.core.config import ScriptedConfig
from llenvs_ray.policies.base import Decision, View


class ScriptedPolicy:
    def __init__(self, config: ScriptedConfig) -> None:
        self._config = config

    async def act(self, view: View) -> Decision:
        await asyncio.sleep(self._config.latency_sec)
        played, commands = len(view.turns) - view.start, self._config.commands
        return Decision(commands[played] if played < len(commands) else view.params.submit_keyword)
