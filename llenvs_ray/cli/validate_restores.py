"""Shows `llenvs-ray validate`'s findings on which states are safe under which restore method."""

import json
from collections import defaultdict
from typing import Any

from rich.console import Console

from llenvs_ray.cli.text import plain_table, printable
from llenvs_ray.jobs.restore_audit import TrajectoryAudit
from llenvs_ray.restore.audit import StateAudit

_METHODS = StateAudit._fields


def audit_as_json(audit: TrajectoryAudit) -> dict[str, Any]:
    states = [
        {"state_id": state.state_id, "step": state.step, "needs_exact": ratings.needs_exact}
        | {method: rating._asdict() for method, rating in ratings._asdict().items()}
        for state, ratings in audit.states.items()
    ]
    has_safe_method = (any(rating == "safe" for rating, _ in ratings) for ratings in audit.states.values())
    return {
        "task_name": audit.task_name,
        "rollout_id": audit.rollout_id,
        "safe": not audit.problem and all(has_safe_method),
        "needs_exact": any(ratings.needs_exact for ratings in audit.states.values()),
        "problem": audit.problem,
        "states": states,
    }


def show_audits(console: Console, reports: list[dict[str, Any]]) -> None:
    table = plain_table("task", "steps", *_METHODS, "why")
    for report in reports:
        alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for state in report["states"]:
            reasons = (state[method]["reason"] for method in _METHODS)
            why = "; ".join(dict.fromkeys(reason.removeprefix("not compared: ") for reason in reasons if reason))
            alike[(*(state[method]["rating"] for method in _METHODS), printable(why))].append(str(state["step"]))
        table.add_section()
        if report["problem"]:
            table.add_row(printable(report["task_name"]), "-", "-", "-", "-", "It cannot be played; see below.")
        for number, (cells, steps) in enumerate(alike.items()):
            table.add_row("" if number else printable(report["task_name"]), ", ".join(steps), *cells)
    console.print(table)
    exact = sorted({report["task_name"] for report in reports if report["needs_exact"]})
    lines = [report["problem"] for report in reports if report["problem"]]
    lines += [f"Tasks that need exact snapshots: {', '.join(exact) or 'none'}"]
    if lacking := sorted({report["task_name"] for report in reports if report["needs_exact"] and not report["safe"]}):
        lines.append(
            "Some have none here. `auto` starts such a task over under gVisor, which `llenvs-ray setup` installs."
        )
        lines.append(
            f"To run them there from the start, put under `environment`: runtimes: {json.dumps({'gvisor': lacking})}"
        )
    console.print(printable("\n".join(lines)), soft_wrap=True)
