"""A stored history as the messages that its policy was sent, made by the same functions that sent them.

An assistant message has the fields that its reply carried, such as `reasoning_content`, under the server's own names.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llenvs_ray.core.params import EnvParams
from llenvs_ray.core.policy_config import OpenAIConfig, PolicyConfig, TerminusConfig
from llenvs_ray.core.records import Turn
from llenvs_ray.env.history import messages_of
from llenvs_ray.policies import openai
from llenvs_ray.policies.model.transport import Json
from llenvs_ray.policies.terminus.handoff import user
from llenvs_ray.policies.terminus.policy import answer_to, context_of, said_in


@dataclass(frozen=True)
class PromptFormat:
    """How a policy is shown a history. A dataset stores it, so a later change of a default prompt alters no export."""

    agent: str
    model: str | None = None
    system_prompt: str | None = None
    history: int | None = None
    parser: str | None = None
    """Terminus-2's."""
    tools: list[Json] | None = None

    @staticmethod
    def of(policy: PolicyConfig, params: EnvParams) -> "PromptFormat":
        tools = openai.function_tools() if params.tool_mode else None
        if isinstance(policy, OpenAIConfig):
            return PromptFormat(
                policy.type, policy.model, openai.system_prompt(policy, params), policy.history, tools=tools
            )
        parser = policy.parser if isinstance(policy, TerminusConfig) else None
        return PromptFormat(policy.type, getattr(policy, "model", None), parser=parser, tools=tools)


@dataclass(frozen=True)
class Exchange:
    step: int
    turn: Turn
    opening: list[Json]
    """The turn's whole prompt, where that is not the one before with its exchange. Otherwise it is empty."""
    is_window: bool
    """The opening only leaves earlier turns out."""
    said: Json
    told: list[Json]


def exchanges(prompt_format: PromptFormat, instruction: str, turns: Sequence[Turn]) -> Iterator[Exchange]:
    own: list[Turn] = []
    shown: list[Json] = []
    for step, turn in enumerate(turns):
        opening: list[Json] = [] if own else [user(instruction)]
        if prompt_format.system_prompt is not None:
            said, *told = openai.turn_messages(turn)
            if not own or openai.hidden_turns(own, prompt_format.history):
                opening = openai.prompt_messages(prompt_format.system_prompt, instruction, own, prompt_format.history)
        elif prompt_format.parser:
            said, told = said_in(turn), [user(answer_to(turn, prompt_format.parser))]
            context = context_of(turn) or ([] if own else _first_prompt(turns[step:]) or opening)
            opening = [] if own and context == shown else context
        else:
            said, *told = messages_of(turn)
        if turn.restarts and told[-1]["role"] == "user":
            told[-1] = user(turn.observation)  # The notice opens the next conversation.
        yield Exchange(step, turn, opening, bool(own and opening and not prompt_format.parser), said, told)
        shown = list(opening) or shown
        shown += [said, *told]
        own.append(turn)
        if turn.restarts:
            instruction, own = turn.notice or "", []


def _first_prompt(turns: Sequence[Turn]) -> list[Json]:
    """Terminus-2 can take over from turns that it did not choose. It then writes its prompt before them."""
    for turn in turns:
        if (context := context_of(turn)) or turn.restarts:
            return (context or [])[:1]
    return []
