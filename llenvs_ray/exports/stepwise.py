"""TRL's stepwise supervision, for process reward models."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from llenvs_ray.core.records import Turn
from llenvs_ray.dataset.findings import ends_of
from llenvs_ray.dataset.tables import Row
from llenvs_ray.exports.columns import ORIGIN, origin
from llenvs_ray.exports.selection import Selection
from llenvs_ray.exports.sft import WHOLE_AGENT


def columns(selection: Selection) -> dict[str, Any]:
    own = {"prompt": pa.string(), "completions": pa.list_(pa.string()), "labels": pa.list_(pa.bool_())}
    return own | {"values": pa.list_(pa.float64()), **ORIGIN}


def rows(selection: Selection) -> Iterator[Row]:
    """A step that led to a state without a label is joined to the next one. The last step has the reward."""
    reader, values, doubts = selection.reader, defaultdict[str, dict[int, float]](dict), dict[str, str]()
    for row in selection.estimates("values"):
        if row["value"] is None:
            continue
        worst, best = ends_of(row)
        is_open = worst <= selection.threshold < best
        if not selection.leaves_out("labels that errors of unclear blame could turn" if is_open else None):
            values[row["rollout_id"]][row["step"]] = row["value"]
            doubts |= {row["rollout_id"]: why} if (why := selection.doubt_in(row)) else {}
    collected = {
        row["rollout_id"] for row in reader.rows("rollouts", ("rollout_id", "kind")) if row["kind"] == "collect"
    }
    for history in selection.histories(collected, token_ids=False):
        row = history.row
        known = values[row["rollout_id"]] | ({} if row["reward"] is None else {len(history.turns): row["reward"]})
        ends = sorted(step for step in known if 0 < step <= len(history.turns))
        unfit = (
            WHOLE_AGENT if history.prompt_format.agent == "harbor" else None if ends else "without a value or a reward"
        )
        if selection.leaves_out(doubts.get(row["rollout_id"], unfit)):
            continue
        texts = list(map(_text, history.turns))
        yield origin(row) | {
            "prompt": history.instruction,
            "completions": ["\n".join(texts[start:end]) for start, end in zip([0, *ends], ends, strict=False)],
            "labels": [known[end] > selection.threshold for end in ends],
            "values": [known[end] for end in ends],
        }


def _text(turn: Turn) -> str:
    said = [turn.reply, turn.action] if turn.action_type == "tool_calls" else [turn.said]
    return "\n".join(filter(None, [*said, turn.shown]))
