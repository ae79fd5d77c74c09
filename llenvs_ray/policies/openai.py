"""The `openai` policy: asks a model for one command in each reply or, in tool mode, for native tool calls."""

import asyncio
from collections.abc import Sequence, Sized
from dataclasses import replace
from functools import partial

from llenvs_ray.core.params import MAX_STEPS, EnvParams
from llenvs_ray.core.policy_config import ChatConfig, OpenAIConfig
from llenvs_ray.core.records import Turn
from llenvs_ray.env.history import conversation_at, messages_of
from llenvs_ray.env.policy import Decision, PolicyInput, no_action
from llenvs_ray.policies.fences import extract_command, may_start_bash
from llenvs_ray.policies.model.client import ModelClient
from llenvs_ray.policies.model.echoed_fields import add_to_memory, with_echoed_fields
from llenvs_ray.policies.model.replies import REJECTION_NOTICES, ModelReply, context_token_ids, mark_context_rewritten
from llenvs_ray.policies.model.token_apis import Continuation
from llenvs_ray.policies.model.transport import Json
from llenvs_ray.sandbox.actions.extraction import Extraction
from llenvs_ray.sandbox.actions.tool_calls import calls_to_text, tool_definitions

SYSTEM_PROMPT = (
    "You are solving a task in a Linux terminal. End each reply with the next shell command. {form} "
    "You will be shown its output. {shell} {steps}When the task is done, give only {keyword} as the command."
)
TOOL_PROMPT = "You are solving a task in a Linux container. Call a tool in each reply. {steps}When it is done, submit."
_FORMAT_HINT = "Put it in one ```bash block."
_SHELL_HINTS = {
    "independent_exec": "Each command runs in a fresh shell.",
    "tmux_session": "The shell keeps its directory and variables between commands.",
}


class OpenAIPolicy:
    def __init__(self, config: OpenAIConfig, client: ModelClient) -> None:
        self._config, self._client = config, client

    async def act(self, policy_input: PolicyInput) -> Decision:
        chat = ChatTurn(self._config, policy_input)
        continuation = chat.continuation() if self._config.api == "tokens" else None
        reply = await self._client.complete(policy_input, chat.messages, tools=chat.tools, continuation=continuation)
        return await chat.decision(reply)


class ChatTurn:
    """Builds the prompt for one step, and reads the reply to it."""

    def __init__(self, config: ChatConfig, policy_input: PolicyInput) -> None:
        instruction, start = conversation_at(policy_input.task, policy_input.turns)
        self._input, self._turns = policy_input, policy_input.turns[start:]
        system = system_prompt(config, policy_input.params)
        self.messages = prompt_messages(system, instruction, self._turns, config.history)
        self.tools = function_tools() if policy_input.params.tool_mode else []
        self._is_new_context = bool(count_hidden_turns(self._turns, config.history) or (start and not self._turns))

    def continuation(self) -> Continuation | None:
        """Return the ids up to the conversation's last reply that has them, and how many messages follow that reply."""
        n_messages = 0
        for turn in () if self._is_new_context else reversed(self._turns):
            n_messages += len(turn_messages(turn))
            if turn.calls and (call := turn.calls[-1]).prompt_token_ids is not None:
                is_whole = call.completion_token_ids is not None
                return Continuation(context_token_ids(self._input.turns), n_messages - 1) if is_whole else None
        return None

    async def decision(self, reply: ModelReply) -> Decision:
        call = mark_context_rewritten(reply.call) if self._is_new_context else reply.call
        decision = await _decision_from(self._input, reply)
        return replace(decision, calls=(call,), memory=add_to_memory(reply.echoed_fields))


def function_tools() -> list[Json]:
    """Return the environment's tools in the format of OpenAI's `tools` field."""
    return [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in tool_definitions()
    ]


def system_prompt(config: ChatConfig, params: EnvParams) -> str:
    """Return the policy's own system prompt, or the built-in one filled in for this environment."""
    return config.system_prompt or (TOOL_PROMPT if params.tool_mode else SYSTEM_PROMPT).format(
        form=Extraction(params).hint if params.answer_extractor else _FORMAT_HINT,
        shell=_SHELL_HINTS[params.text_exec_mode],
        steps=f"You have {params.max_steps} replies in all. " if params.max_steps < MAX_STEPS else "",
        keyword=params.submit_keyword,
    )


def count_hidden_turns(turns: Sized, history: int | None) -> int:
    """Count the oldest turns that are left out of the prompt when only the last `history` turns are shown."""
    return 0 if history is None else max(len(turns) - history, 0)


def prompt_messages(system: str, instruction: str, turns: Sequence[Turn], history: int | None) -> list[Json]:
    """Build the prompt that follows `turns`, which are the turns of the current conversation."""
    if hidden := count_hidden_turns(turns, history):
        instruction += f"\n\n[Your first {hidden} steps are not shown.]"
    first_messages = [{"role": "system", "content": system}, {"role": "user", "content": instruction}]
    return [*first_messages, *(message for turn in turns[hidden:] for message in turn_messages(turn))]


def turn_messages(turn: Turn) -> tuple[Json, ...]:
    """Return a turn's assistant message, followed by its observations. A non-zero exit code is added to the output."""
    status = f"[exit code: {turn.exit_code}]" if turn.exit_code else ""
    if not turn.observation.endswith(status):
        turn = replace(turn, observation=f"{turn.observation}\n{status}")
    reply_message, *observations = messages_of(turn)
    return with_echoed_fields(reply_message, turn), *observations


async def _decision_from(policy_input: PolicyInput, reply: ModelReply) -> Decision:
    text, params = reply.text, policy_input.params
    if feedback := REJECTION_NOTICES.get(reply.call.finish_reason):
        return no_action(policy_input, text, feedback)
    if params.tool_mode:
        if not reply.tool_calls:
            return no_action(policy_input, text, "[Error: The action has no tool call.]")
        return Decision(calls_to_text(reply.tool_calls), text or None)
    if params.answer_extractor:
        return Decision(text)
    find = partial(extract_command, text, params.submit_keyword)
    if not (action := await asyncio.to_thread(find) if may_start_bash(text) else find()):
        return no_action(policy_input, text, "[Your reply has no command, and nothing was run.]")
    return Decision(action, None if text == action else text)
