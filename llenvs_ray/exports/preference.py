"""TRL's preference pairs: two first actions from one state, whose Q-values differ significantly."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from llenvs_ray.core.branching import ActionsConfig
from llenvs_ray.core.errors import JobError
from llenvs_ray.core.records import GIVEN, SAMPLED, TAKEN
from llenvs_ray.dataset.reader import History, Reader
from llenvs_ray.dataset.tables import Row
from llenvs_ray.exports.chat import settings, with_reasoning
from llenvs_ray.exports.columns import ORIGIN, origin
from llenvs_ray.exports.selection import Selection
from llenvs_ray.exports.wording import as_reply
from llenvs_ray.policies.model.transport import Json
from llenvs_ray.sandbox.actions.tool_calls import as_openai_calls, calls_in

_UNKNOWN_FORM = "pairs with a given command, which only your `answer_extractor` knows how to write"


class _Pair(NamedTuple):
    better: Row
    worse: Row
    rejected_id: str
    """The rollout whose first reply stands for the worse action."""


def columns(selection: Selection) -> dict[str, Any]:
    own = {"q_chosen": pa.float64(), "q_rejected": pa.float64(), **ORIGIN, "state_id": pa.string()}
    return selection.chat.columns("prompt", "chosen", "rejected") | own


def rows(selection: Selection) -> Iterator[Row]:
    reader, encode = selection.reader, selection.chat.encode
    if not (branch := reader.manifest.job.branch) or branch.actions == ActionsConfig():
        raise JobError(f"{reader.path} has no Q-values to make pairs of. Run a job with `branch.actions`.")
    pairs: dict[str, list[_Pair]] = defaultdict(list)
    for _, arms in groupby(selection.estimates("q_values"), key=lambda row: row["state_id"]):
        for chosen_id, pair in _pairs(selection, {row["arm"]: row for row in arms}):
            pairs[chosen_id].append(pair)
    every = [pair for found in pairs.values() for pair in found]
    thoughts = _thoughts(reader, {(pair.better["rollout_id"], pair.better["step"]) for pair in every})
    losers = reader.histories({pair.rejected_id for pair in every}, token_ids=False)
    rejected = {history.row["rollout_id"]: _first_reply(reader, history, thoughts) for history in losers}
    for history in reader.histories(pairs.keys(), token_ids=False):
        chosen, prompt = _first_reply(reader, history, thoughts), encode(history.prompt_at(history.row["first_step"]))
        for better, worse, rejected_id in pairs[history.row["rollout_id"]]:
            if not (chosen and (loser := rejected[rejected_id])):
                selection.leaves_out(_UNKNOWN_FORM)
                continue
            yield origin(better) | {
                "state_id": better["state_id"],
                "prompt": prompt,
                "chosen": encode([chosen]),
                "rejected": encode([loser]),
                **settings(history.prompt_format),
                "q_chosen": better["q"],
                "q_rejected": worse["q"],
            }


def _pairs(selection: Selection, arms: dict[str, Row]) -> Iterator[tuple[str, _Pair]]:
    """One state's, each with the rollout whose first reply stands for the better action."""
    tool_mode = selection.reader.manifest.job.environment.params.tool_mode
    # A sampled reply is the branches' model's own, a taken one is some policy's, and a given one is nobody's.
    ranked = sorted(arms.values(), key=lambda arm: (arm["arm"].startswith(GIVEN), arm["arm"] == TAKEN))
    effects = {arm["arm"]: _effect(arm["action"], tool_mode) for arm in ranked if arm["action"] is not None}

    def example(arm: Row) -> str:
        alike = (other for other in ranked if effects.get(other["arm"]) == effects[arm["arm"]])
        return str((next(alike) if arm["arm"].startswith(GIVEN) else arm)["example_rollout_id"])

    seen: set[tuple[str, str]] = set()
    for better in ranked:
        for worse in (arm for arm in ranked if arm["arm"] in better["better_than"]):
            key = effects[better["arm"]], effects[worse["arm"]]
            if key in seen or key[0] == key[1]:
                continue
            if not selection.leaves_out(selection.doubt_in(better) or selection.doubt_in(worse)):
                seen.add(key)
                yield example(better), _Pair(better, worse, example(worse))
    selection.leaves_out(None if seen else "states without a significant difference")


def _effect(action: str, tool_mode: bool) -> str:
    """It is the same for two actions that run the same, whatever their calls' ids and their pauses."""
    if tool_mode:
        return json.dumps([[call.name, call.arguments] for call in calls_in(action)], sort_keys=True)
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if not (typed := json.loads(action))["submit"]:
            return "".join(command["keystrokes"] for command in typed["commands"]).removesuffix("\n")
    return action


def _thoughts(reader: Reader, places: Collection[tuple[str, int]]) -> dict[tuple[str, int], str]:
    """The reasoning of trajectories at these steps. An arm that repeats such a step has only its reply."""
    steps = reader.rows("steps", ("rollout_id", "step", "reasoning"), {rollout_id for rollout_id, _ in places})
    found = (((row["rollout_id"], row["step"]), row["reasoning"]) for row in steps if row["reasoning"])
    return {place: reasoning for place, reasoning in found if place in places}


def _first_reply(reader: Reader, history: History, thoughts: dict[tuple[str, int], str]) -> Json | None:
    """As a model wrote it, even where the history shows a stand-in, or else as the prompt asks for it."""
    row, collected = history.row, reader.manifest.prompt_formats["collect"]
    first = history.exchanges[row["first_step"]]
    turn, message = first.turn, with_reasoning(first.said, first.turn)
    if turn.action_type == "tool_calls" and not (turn.tool_results or turn.invalid_action):
        message = message | {"tool_calls": as_openai_calls(turn.action)}  # They destroyed the container.
    if row["arm"] == TAKEN and (thought := thoughts.get((row["parent_rollout_id"], first.step))):
        message = message | {"reasoning_content": thought}
    if turn.reply or turn.action_type != "text" or turn.invalid_action:
        return message | ({"content": turn.reply} if turn.reply else {})
    if row["arm"].startswith(SAMPLED) or (row["arm"] == TAKEN and collected.system_prompt is not None):
        return message
    reply = as_reply(turn.action, history.prompt_format, reader.manifest.job.environment.params)
    return None if reply is None else message | {"content": reply}
