"""Moves the work from a full context to a new one: a summary, questions about it, and their answers."""

from collections.abc import AsyncGenerator
from contextlib import suppress

from llenvs_ray.core.errors import ContextOverflowError
from llenvs_ray.core.records import ModelCall
from llenvs_ray.env.policy import PolicyInput
from llenvs_ray.policies.model.client import ModelClient
from llenvs_ray.policies.model.replies import Reply
from llenvs_ray.policies.model.transport import Json
from llenvs_ray.policies.terminus.briefing import screen
from llenvs_ray.tasks.harbor_internals import terminus_prompt

_SHARES = (1, 0.75, 0.5, 0.25)
"""Of the exchanges, from the first, that are summarised. With no tokeniser here, only the server knows what fits."""
_SCREEN_CHARS = 1000


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def assistant(text: str) -> Json:
    return {"role": "assistant", "content": text}


class Handoff:
    def __init__(self, client: ModelClient, policy_input: PolicyInput, instruction: str) -> None:
        self._client, self._view, self._instruction = client, policy_input, instruction
        self.calls: list[ModelCall] = []

    async def contexts(self, history: list[Json]) -> AsyncGenerator[list[Json]]:
        """Messages to go on with, from the fullest to the barest. `history` ends with a reply."""
        shown, instruction = await screen(self._view), self._instruction
        replies = [place for place, message in enumerate(history, 1) if message["role"] == "assistant"]
        for end in dict.fromkeys(replies[int(share * (len(replies) - 1))] for share in _SHARES):
            try:
                context = await self._interview(history[:end], shown)
            except ContextOverflowError:
                continue
            yield context
            break
        shown, brief = shown[-_SCREEN_CHARS:], None
        with suppress(ContextOverflowError):
            brief = await self._ask(
                "short_summary", [user(terminus_prompt("Briefly continue this task", instruction, shown))]
            )
        if brief is not None:
            yield [history[0], user(terminus_prompt("\n\nSummary: ", instruction, brief.text))]
        yield [history[0], user(f"{instruction}\n\nCurrent state: {shown}")]

    async def _interview(self, history: list[Json], shown: str) -> list[Json]:
        asking = [*history, user(terminus_prompt("You are about to hand off", self._instruction))]
        summary = await self._ask("summary", asking)
        opening = user(terminus_prompt("You are picking up work", self._instruction, summary.text, shown))
        questions = await self._ask("questions", [opening])
        relayed = user(terminus_prompt("The next agent has a few questions") + questions.text)
        answers = await self._ask("answers", [*asking, _said(summary), relayed])
        closing = terminus_prompt("Here are the answers") + answers.text
        closing += "\n\n" + terminus_prompt("Continue working on this task")
        return [history[0], opening, _said(questions), user(closing)]

    async def _ask(self, purpose: str, messages: list[Json]) -> Reply:
        reply = await self._client.complete(self._view, messages, purpose=purpose)
        self.calls.append(reply.call)
        return reply


def _said(reply: Reply) -> Json:
    return assistant(reply.text) | {name: value for name, value in reply.carried.items() if name != "tool_calls"}
