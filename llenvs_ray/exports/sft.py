"""TRL's conversational prompts and completions, for supervised training.

Each reply is a row of its own, because a trainer puts loss on all of a completion and on nothing of its prompt.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import pyarrow as pa

from llenvs_ray.core.records import Turn
from llenvs_ray.dataset.reader import History
from llenvs_ray.dataset.tables import Row
from llenvs_ray.exports.chat import Chat, settings, with_reasoning
from llenvs_ray.exports.columns import ORIGIN, origin
from llenvs_ray.exports.selection import Selection
from llenvs_ray.policies.model.replies import COMPLAINTS

WHOLE_AGENT = "by an agent of Harbor's, whose run has no turns until it is imported"


def columns(selection: Selection) -> dict[str, Any]:
    own = {"message_mask": pa.list_(pa.bool_()), "reward": pa.float64(), **ORIGIN, "step": pa.int64()}
    return selection.chat.columns("prompt", "completion", "messages") | own


def rows(selection: Selection) -> Iterator[Row]:
    for history in selection.histories(token_ids=False):
        if selection.leaves_out(WHOLE_AGENT if history.prompt_format.agent == "harbor" else None):
            continue
        taught = {step for step, turn in enumerate(history.turns) if history.chose(step) and _is_worth_teaching(turn)}
        if selection.leaves_out(None if taught else "without an action of the policy's own"):
            continue
        shared = origin(history.row) | {"reward": history.row["reward"]} | settings(history.prompt_format)
        yield from (sample | shared for sample in _samples(history, taught, selection.chat))


def _is_worth_teaching(turn: Turn) -> bool:
    """A reply that was cut off would teach stopping in mid-sentence, and a stand-in is not the policy's text."""
    if turn.late or (turn.calls and turn.calls[-1].finish_reason in COMPLAINTS):
        return False
    if turn.action_type == "tool_calls":
        return bool(turn.tool_results)
    return bool(turn.said) and not (turn.invalid_action and turn.reply not in (None, turn.action))


def _samples(history: History, taught: set[int], chat: Chat) -> Iterator[Row]:
    starts = [each.step for each in history.exchanges if each.opening]
    for start, end in pairwise([*starts, len(history.turns)]):
        messages, places = list(history.exchanges[start].opening), dict[int, int]()
        for each in history.exchanges[start:end]:
            places |= {each.step: len(messages)} if each.step in taught else {}
            messages += [each.said, *each.told]
        if not places:
            continue
        context = chat.encode(messages[: max(places.values()) + 1])
        for step, place in places.items():
            prompt, completion, whole = context.slice(0, place), context.slice(place, 1), context.slice(0, place + 1)
            if (reply := with_reasoning(messages[place], history.turns[step])) != messages[place]:
                whole = pa.concat_arrays([prompt, completion := chat.encode([reply])])
            mask = [False] * place + [True]
            yield {"prompt": prompt, "completion": completion, "messages": whole, "message_mask": mask, "step": step}
