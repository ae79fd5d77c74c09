"""What follows from an episode's turns: the conversation that it is in, and its chat messages."""

from collections.abc import Sequence
from typing import Any

from llenvs_ray.core.records import Grade, StopReason, Turn
from llenvs_ray.sandbox.actions.tool_calls import as_openai_calls
from llenvs_ray.tasks.task import Task

type Ending = tuple[StopReason, Grade]


def conversation_at(task: Task, turns: Sequence[Turn]) -> tuple[str, int]:
    """Return the instruction of the conversation that follows these turns, and the step at which it began."""
    start = max((step for step, turn in enumerate(turns, 1) if turn.restarts), default=0)
    return (turns[start - 1].notice or "") if start else task.instruction, start


def messages_of(turn: Turn) -> tuple[dict[str, Any], ...]:
    """Return both sides of a turn as OpenAI chat messages."""
    if not turn.tool_results:
        said = (turn.reply or "") if turn.action_type == "tool_calls" else turn.said
        return {"role": "assistant", "content": said}, {"role": "user", "content": turn.shown}
    calls = as_openai_calls(turn.action)
    results = [
        {"role": "tool", "tool_call_id": result.call_id, "content": result.output} for result in turn.tool_results
    ]
    notice = [{"role": "user", "content": turn.notice}] if turn.notice else []
    return {"role": "assistant", "content": turn.reply, "tool_calls": calls}, *results, *notice
