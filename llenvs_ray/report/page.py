"""Renders the page. Transcripts are taken in order of interest until its budget of bytes is spent."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from llenvs_ray.core.errors import MachineError
from llenvs_ray.core.files import publish, staged
from llenvs_ray.dataset.reader import Reader
from llenvs_ray.report.figures import figures_of, findings_of
from llenvs_ray.report.health import IDENTICAL_ADVICE, health_of
from llenvs_ray.report.tree import choose_branches, choose_trajectories, command_of

_BUDGET = 15 * 10**6
"""For trajectories and transcripts. The tables are bounded by their numbers of rows."""
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PICTURES = 0x2400


def write_report(dataset: Path, target: Path) -> None:
    text = _render(Reader(dataset))
    try:
        with staged(target.parent) as file:
            file.write_text(text, encoding="utf-8")
            publish(file, target)
    except OSError as error:
        raise MachineError(f"Cannot write {target}: {error.strerror}. Choose another `--output`.") from None


def _render(reader: Reader) -> str:
    pages = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"clip": _clipped, "command": command_of, "number": _number, "code": _with_code}
    parts: Any = pages.get_template("parts.html").module
    findings = findings_of(reader)
    chosen, n_trajectories = choose_trajectories(reader, findings)
    wanted = choose_branches(reader, chosen)
    left, shown = _BUDGET, {}
    for rollout_id, trajectory in chosen.items():
        if (size := _size(parts.chart(trajectory) + parts.trajectory(trajectory, {}))) <= left - _BUDGET // 3:
            left, shown[rollout_id] = left - size, trajectory
    branches: dict[str, dict[int, list[Markup]]] = defaultdict(lambda: defaultdict(list))
    n_shown = sum(bool(trajectory.row) for trajectory in shown.values())
    texts = {h.row["rollout_id"]: (h.row, parts.branch(h.row, h.turns)) for h in reader.histories(set(wanted))}
    for row, text in map(texts.__getitem__, wanted):
        if row["parent_rollout_id"] in shown and _size(text) <= left:
            branches[row["parent_rollout_id"]][row["first_step"]].append(text)
            left, n_shown = left - _size(text), n_shown + 1
    return pages.get_template("page.html").render(
        name=reader.path.resolve().name,
        state=reader.state,
        job=reader.manifest.job,
        figures=figures_of(reader),
        health=health_of(reader.path),
        identical_advice=IDENTICAL_ADVICE,
        findings=findings,
        searches=Counter(row["result"] for row in reader.rows("bisections", ("result",))),
        chosen=chosen,
        shown=shown,
        branches=branches,
        n_trajectories=n_trajectories,
        n_shown=n_shown,
    )


def _size(text: str) -> int:
    return len(text.encode())


def _visible(value: object) -> object:
    """A control character, such as a terminal's escape, becomes its picture."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _CONTROLS.sub(lambda found: chr(_PICTURES + code) if (code := ord(found[0])) < 32 else "\ufffd", value)


def _clipped(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [{len(text) - most:,} characters left out] {text[-most // 2 :]}"


def _with_code(text: str) -> Markup:
    """The engine's own advice, in which backquotes mark keys and options."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text)))


def _number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.2f}"
