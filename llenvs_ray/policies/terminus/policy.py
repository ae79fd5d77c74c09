"""The conversation, and from a reply to keystrokes.

A turn's memory has the messages that it answered, where those do not follow from earlier turns: at the start, and
after a handoff. All else is made again from the turns, so a branch sends what its parent sent.
"""

import json
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from llenvs_ray.core.errors import ContextOverflowError
from llenvs_ray.core.policy_config import TerminusConfig
from llenvs_ray.core.records import Turn
from llenvs_ray.env.history import conversation_at
from llenvs_ray.env.policy import Decision, PolicyInput, no_action
from llenvs_ray.policies.base import recall
from llenvs_ray.policies.fences import after_thinking
from llenvs_ray.policies.model.carried import remembered, with_carried
from llenvs_ray.policies.model.client import ModelClient
from llenvs_ray.policies.model.replies import COMPLAINTS, CUT_OFF, Reply, rewritten
from llenvs_ray.policies.model.transport import Json
from llenvs_ray.policies.terminus.briefing import first_prompt, shortened
from llenvs_ray.policies.terminus.handoff import Handoff, assistant, user
from llenvs_ray.sandbox.actions.extraction import storable
from llenvs_ray.sandbox.actions.keystrokes import keys_to_text
from llenvs_ray.tasks.harbor_internals import terminus_parser, terminus_prompt

_KIND = "terminus-2"
_CONFIRM = {"json": "true in your JSON response again", "xml": "</task_complete> again"}
_PROPER = {"json": "JSON response", "xml": "response"}


class TerminusPolicy:
    def __init__(self, config: TerminusConfig, client: ModelClient) -> None:
        self._config, self._client, self._form = config, client, config.parser

    async def act(self, policy_input: PolicyInput) -> Decision:
        instruction, began = conversation_at(policy_input.task, policy_input.turns)
        own = policy_input.turns[began:]
        messages, is_new = await self._messages(policy_input, instruction, own)
        handoff, reply = Handoff(self._client, policy_input, instruction), None
        can_hand_over = self._config.summarize and bool(own)
        if not (can_hand_over and self._is_nearly_full(own)):
            try:
                reply = await self._client.complete(policy_input, messages)
            except ContextOverflowError:
                if not can_hand_over:
                    raise
        if not reply:
            messages, reply = await self._hand_over(policy_input, handoff, messages[:-1], own[-1].notice)
            is_new = True
        decision, notes = self._read(policy_input, reply, confirming=bool(own) and is_confirming(own[-1]))
        call = rewritten(reply.call) if is_new and policy_input.turns else reply.call
        memory = remembered(reply.carried, as_memory(notes, messages if is_new else None))
        return replace(decision, calls=(*handoff.calls, call), memory=memory)

    async def _messages(
        self, policy_input: PolicyInput, instruction: str, own: Sequence[Turn]
    ) -> tuple[list[Json], bool]:
        """And whether they start anew."""
        later: list[Json] = []
        for turn in reversed(own):
            later += [user(answer_to(turn, self._form)), said_in(turn)]
            if context := context_of(turn):
                return [*context, *reversed(later)], False
        with policy_input.clock.paused():
            return [user(await first_prompt(policy_input, self._form, instruction)), *reversed(later)], True

    def _is_nearly_full(self, own: Sequence[Turn]) -> bool:
        last = next((turn.calls[-1] for turn in reversed(own) if turn.calls and turn.calls[-1].prompt_tokens), None)
        used = (last.prompt_tokens or 0) + (last.completion_tokens or 0) if last else 0
        limit = self._config.context_tokens
        return limit is not None and limit - used < self._config.summarize_below_tokens

    async def _hand_over(
        self, policy_input: PolicyInput, handoff: Handoff, history: list[Json], notice: str | None
    ) -> tuple[list[Json], Reply]:
        async with aclosing(handoff.contexts(history)) as contexts:
            async for messages in contexts:
                messages[-1]["content"] += f"\n\n{notice}" if notice else ""
                with suppress(ContextOverflowError):
                    return messages, await self._client.complete(policy_input, messages)
        raise ContextOverflowError("Not even the task and the screen fit into the model's context.")

    def _read(self, policy_input: PolicyInput, reply: Reply, *, confirming: bool) -> tuple[Decision, dict[str, Any]]:
        """The action, and what to remember of it. A reply that is not understood leaves a confirmation open."""
        reader, text = terminus_parser(self._form), after_thinking(reply.text)
        unchanged = {"confirming": True} if confirming else {}
        if reply.call.finish_reason == CUT_OFF:
            salvage = getattr(reader, "salvage_truncated_response", None)
            if not (text := salvage(text)[0] if salvage else ""):
                limit = f"{self._config.max_tokens} tokens" if self._config.max_tokens else "the maximum output length"
                return no_action(
                    policy_input, reply.text, terminus_prompt("NONE of the actions", limit, limit, limit)
                ), unchanged
        elif complaint := COMPLAINTS.get(reply.call.finish_reason):
            return no_action(policy_input, reply.text, complaint), unchanged
        try:
            parsed = reader.parse_response(text)
            problem = parsed.error and parsed.error + (f"\nWARNINGS: {parsed.warning}" if parsed.warning else "")
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            problem = str(error)
        if problem:
            complaint = terminus_prompt(
                "Previous response had parsing errors", f"ERROR: {problem}", _PROPER[self._form]
            )
            return no_action(policy_input, reply.text, complaint), unchanged
        commands = [(command.keystrokes, command.duration) for command in parsed.commands]
        action = keys_to_text(commands, submit=parsed.is_task_complete and confirming)
        decision = Decision(action, reply.text, literal=True, keystrokes=True)
        if parsed.is_task_complete:
            return decision, {} if confirming else {"confirming": True}
        return decision, {"warning": storable(parsed.warning)} if parsed.warning else {}


def said_in(turn: Turn) -> Json:
    return with_carried(assistant(turn.said), turn)


def answer_to(turn: Turn, form: str) -> str:
    """What the model is told after the turn."""
    memory, output = _memory(turn), shortened(turn.observation)
    if turn.invalid_action or turn.imported:
        return turn.observation
    if is_confirming(turn):
        return terminus_prompt(_CONFIRM[form], output)
    if warning := memory.get("warning"):
        return terminus_prompt("Previous response had warnings", f"WARNINGS: {warning}", output)
    return replace(turn, observation=output).shown


def is_confirming(turn: Turn) -> bool:
    """Whether the model has called the task complete, and is asked to say so again."""
    return bool(_memory(turn).get("confirming"))


def context_of(turn: Turn) -> list[Json] | None:
    return _memory(turn).get("context")


def as_memory(notes: dict[str, Any], context: list[Json] | None) -> str | None:
    memory = notes | ({"context": context} if context else {})
    return json.dumps({_KIND: memory}) if memory else None


def _memory(turn: Turn) -> dict[str, Any]:
    return recall(turn, _KIND) or {}
