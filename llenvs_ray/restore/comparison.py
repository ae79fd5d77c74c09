"""Decides whether a replay gave what the original did. Pure logic over turns and fingerprints."""

import os
import re
from collections.abc import Iterable, Mapping
from itertools import zip_longest

from llenvs_ray.core.listing_summary import differing_paths
from llenvs_ray.core.records import Turn
from llenvs_ray.core.states import Fingerprint

type Faithfulness = tuple[bool | None, str | None]
"""Whether a replay is faithful, or None if that cannot be told, and the reason."""

_MOST_NAMED = 5
_QUOTED_CHARS = 80
_SILENCE = re.compile(r"\[(Command completed successfully with no output|exit code: \d+)\]")

_INCIDENTAL = re.compile(
    r"^\[\d+\][-+]? .*\n?"  # A shell reports a job's end at whichever prompt comes next.
    r"|(\b[A-Z][a-z]{2} [ \d]\d |\d{4}-\d\d-\d\d[ T])?\d\d:\d\d(:\d\d(\.\d+)?)?"  # A time, such as `ls -l` shows.
    r"|^environment: line \d+: ",  # An error of the channel's own script, whose lines differ between releases.
    re.MULTILINE,
)


def step_difference(step: int, recorded: Turn, replayed: Turn) -> str | None:
    """Describe how a replayed step's exit code or output differs from the record, if it does."""
    if recorded.imported:  # It has no exit code, and its output is in another program's form.
        return None
    if _ending(replayed) != _ending(recorded):
        return f"step {step} ended with {_ending(replayed)} in the replay, not {_ending(recorded)}"
    for ours, theirs in zip_longest(_printed(replayed), _printed(recorded), fillvalue=""):
        if ours != theirs:
            return f"step {step} printed {ours[:_QUOTED_CHARS]!r} in the replay, not {theirs[:_QUOTED_CHARS]!r}"
    return None


def why_not_comparable(recorded: Fingerprint) -> str | None:
    """Name what a state holds that no replay can be shown to give back, such as a process's memory."""
    return f"not compared: {recorded.unseen}" if recorded.unseen and recorded.tmpfs is None else None


def compare_fingerprints(
    recorded: Fingerprint, replayed: Fingerprint, listing: Mapping[str, str] | None
) -> Faithfulness:
    """`listing` has a digest for each of the replay's files. It serves to name the files that differ."""
    same_kind = recorded.files and replayed.files and recorded.files.split(":")[0] == replayed.files.split(":")[0]
    if same_kind and recorded.files != replayed.files:
        paths = differing_paths(listing, recorded.sketch) if listing and recorded.sketch else []
        return False, "the replay gave other files" + _named(path.removeprefix(".") or "/" for path in paths)
    if recorded.shell != replayed.shell:
        return False, "the replay gave another shell state"
    if bool(recorded.unseen) != bool(replayed.unseen) or (recorded.tmpfs is not None and replayed.tmpfs is None):
        side, what = ("replay", replayed.unseen) if replayed.unseen else ("original", recorded.unseen)
        return False, f"only the {side} has this: {what}"
    if why := why_not_comparable(recorded):
        return None, why
    if entries := set(recorded.tmpfs or ()) ^ set(replayed.tmpfs or ()):
        return False, "the replay gave other files" + _named("/" + entry.partition("  /")[2] for entry in entries)
    if recorded.image_id != replayed.image_id:
        return None, "not compared: the image, which was rebuilt"
    return (True, None) if same_kind else (None, "not compared: the files")


def _named(paths: Iterable[str]) -> str:
    """A directory differs whenever a name in it does, so it is only named if nothing inside it is."""
    found = set(paths)
    found -= {os.path.dirname(path) for path in found if path != "/"}
    names = [ascii(path)[1:-1] if not path.isprintable() else path for path in sorted(found)]
    more = " and more" if len(names) > _MOST_NAMED else ""
    return f": {', '.join(names[:_MOST_NAMED])}{more}" if names else ""


def _ending(turn: Turn) -> str:
    codes = [result.exit_code for result in turn.tool_results if result.status != "invalid"] or [turn.exit_code]
    return " and ".join("a timeout" if code is None else f"exit code {code}" for code in codes)


def _printed(turn: Turn) -> list[str]:
    texts = [result.output for result in turn.tool_results] or [turn.observation]
    texts = [_INCIDENTAL.sub("", text).strip() for text in texts]
    return [line for text in texts for line in ("" if _SILENCE.fullmatch(text) else text).split("\n")]
