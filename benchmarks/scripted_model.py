"""A model on loopback that takes a second over each reply."""

import time
from collections.abc import Sequence

from support.model_server import ModelServer, steps_taken

LATENCY_SECONDS = 1


class ScriptedModel(ModelServer):
    """Replies with the command for the conversation's step, so a branch goes on as its trajectory did."""

    def __init__(self, commands: Sequence[str]) -> None:
        super().__init__()
        self._commands, self.respond = [*commands, "SUBMIT"], self._think

    def _think(self, request: dict) -> str:
        time.sleep(LATENCY_SECONDS)
        return f"```bash\n{self._commands[steps_taken(request)]}\n```"
