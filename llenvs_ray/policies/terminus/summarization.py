"""Replaces a full context by a short one, as Terminus-2 does.

The model first summarises its work. In a fresh context it then asks questions about the summary, and answers them in
the old context. The summary, questions and answers open the new conversation.
"""

from collections.abc import AsyncGenerator
from contextlib import suppress

from llenvs_ray.core.errors import ContextOverflowError
from llenvs_ray.core.records import ModelCall
from llenvs_ray.env.policy import PolicyInput
from llenvs_ray.policies.model.client import ModelClient
from llenvs_ray.policies.model.messages import assistant_message, user_message
from llenvs_ray.policies.model.replies import ModelReply
from llenvs_ray.policies.model.transport import Json
from llenvs_ray.policies.terminus.observations import capture_screen
from llenvs_ray.tasks.harbor_internals import terminus_prompt

_HISTORY_FRACTIONS = (1, 0.75, 0.5, 0.25)
"""How much of the history, counted from its start, to try to summarise. There is no tokeniser here, so the only way to
find out what fits is to send it."""
_SCREEN_CHARS = 1000


class Summarizer:
    """Summarises one conversation. `calls` collects its model requests, so that they are stored with the next turn."""

    def __init__(self, client: ModelClient, policy_input: PolicyInput, instruction: str) -> None:
        self._client, self._policy_input, self._instruction = client, policy_input, instruction
        self.calls: list[ModelCall] = []

    async def contexts(self, history: list[Json]) -> AsyncGenerator[list[Json]]:
        """Yield conversations to continue with, from the most detailed to the shortest, until one fits.

        `history` must end with one of the model's replies.
        """
        screen_text, instruction = await capture_screen(self._policy_input), self._instruction
        reply_ends = [position for position, message in enumerate(history, 1) if message["role"] == "assistant"]
        for end in dict.fromkeys(reply_ends[int(fraction * (len(reply_ends) - 1))] for fraction in _HISTORY_FRACTIONS):
            try:
                context = await self._summarize_with_questions(history[:end], screen_text)
            except ContextOverflowError:
                continue
            yield context
            break
        screen_text, short_summary = screen_text[-_SCREEN_CHARS:], None
        with suppress(ContextOverflowError):
            short_summary = await self._ask(
                "short_summary", [user_message(terminus_prompt("Briefly continue this task", instruction, screen_text))]
            )
        if short_summary is not None:
            yield [history[0], user_message(terminus_prompt("\n\nSummary: ", instruction, short_summary.text))]
        yield [history[0], user_message(f"{instruction}\n\nCurrent state: {screen_text}")]

    async def _summarize_with_questions(self, history: list[Json], screen_text: str) -> list[Json]:
        summary_request = [*history, user_message(terminus_prompt("You are about to hand off", self._instruction))]
        summary = await self._ask("summary", summary_request)
        opening = user_message(terminus_prompt("You are picking up work", self._instruction, summary.text, screen_text))
        questions = await self._ask("questions", [opening])
        questions_request = user_message(terminus_prompt("The next agent has a few questions") + questions.text)
        answers = await self._ask("answers", [*summary_request, _as_message(summary), questions_request])
        closing = terminus_prompt("Here are the answers") + answers.text
        closing += "\n\n" + terminus_prompt("Continue working on this task")
        return [history[0], opening, _as_message(questions), user_message(closing)]

    async def _ask(self, purpose: str, messages: list[Json]) -> ModelReply:
        reply = await self._client.complete(self._policy_input, messages, purpose=purpose)
        self.calls.append(reply.call)
        return reply


def _as_message(reply: ModelReply) -> Json:
    return assistant_message(reply.text) | {
        name: value for name, value in reply.echoed_fields.items() if name != "tool_calls"
    }
