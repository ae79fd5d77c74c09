"""Renders the report. Transcripts are added, the most interesting first, until the page reaches its size limit."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from llenvs_ray.core.errors import MachineError
from llenvs_ray.core.files import publish, staged
from llenvs_ray.dataset.reader import Reader
from llenvs_ray.report.health import DUPLICATES_ADVICE, health_of
from llenvs_ray.report.statistics import compute_statistics, value_drops
from llenvs_ray.report.transcripts import choose_branches, choose_trajectories, command_of

_TRANSCRIPT_BYTES = 15 * 10**6
"""The size limit for trajectories and branch transcripts together. The tables are limited by their number of rows."""
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CONTROL_PICTURES_START = 0x2400


def write_report(dataset: Path, target: Path) -> None:
    text = _render(Reader(dataset))
    try:
        with staged(target.parent) as file:
            file.write_text(text, encoding="utf-8")
            publish(file, target)
    except OSError as error:
        raise MachineError(f"Cannot write {target}: {error.strerror}. Choose another `--output`.") from None


def _render(reader: Reader) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_show_control_characters,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"clip": _clip, "command": command_of, "number": _format_number, "code": _backquotes_to_code}
    macros: Any = templates.get_template("macros.html").module
    drops = value_drops(reader)
    chosen, n_trajectories = choose_trajectories(reader, drops)
    branch_ids = choose_branches(reader, chosen)
    bytes_left, shown = _TRANSCRIPT_BYTES, {}
    # Trajectories may use two thirds of the limit, so that there is room left for their branches.
    for rollout_id, trajectory in chosen.items():
        size = _size_in_bytes(macros.chart(trajectory) + macros.trajectory(trajectory, {}))
        if size <= bytes_left - _TRANSCRIPT_BYTES // 3:
            bytes_left, shown[rollout_id] = bytes_left - size, trajectory
    branches: dict[str, dict[int, list[Markup]]] = defaultdict(lambda: defaultdict(list))
    n_shown = sum(bool(trajectory.row) for trajectory in shown.values())
    texts = {h.row["rollout_id"]: (h.row, macros.branch(h.row, h.turns)) for h in reader.histories(set(branch_ids))}
    for row, text in map(texts.__getitem__, branch_ids):
        if row["parent_rollout_id"] in shown and _size_in_bytes(text) <= bytes_left:
            branches[row["parent_rollout_id"]][row["first_step"]].append(text)
            bytes_left, n_shown = bytes_left - _size_in_bytes(text), n_shown + 1
    return templates.get_template("page.html").render(
        name=reader.path.resolve().name,
        state=reader.state,
        job=reader.manifest.job,
        statistics=compute_statistics(reader),
        health=health_of(reader.path),
        duplicates_advice=DUPLICATES_ADVICE,
        drops=drops,
        searches=Counter(row["result"] for row in reader.rows("bisections", ("result",))),
        chosen=chosen,
        shown=shown,
        branches=branches,
        n_trajectories=n_trajectories,
        n_shown=n_shown,
    )


def _size_in_bytes(text: str) -> int:
    return len(text.encode())


def _show_control_characters(value: object) -> object:
    """Replace a control character, such as a terminal's escape, by the Unicode symbol that depicts it."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _CONTROL_CHARACTERS.sub(
        lambda found: chr(_CONTROL_PICTURES_START + code) if (code := ord(found[0])) < 32 else "\ufffd", value
    )


def _clip(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    return f"{text[: max_chars // 2]} [{len(text) - max_chars:,} characters left out] {text[-max_chars // 2 :]}"


def _backquotes_to_code(text: str) -> Markup:
    """Turn backquoted spans into <code> elements. This is for the engine's own advice, which names keys and options."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text)))


def _format_number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.2f}"
