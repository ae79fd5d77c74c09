"""Formats a dataset's health as lines of text, for the closing summary and for `status`."""

from collections.abc import Mapping

from llenvs_ray.cli.text import printable
from llenvs_ray.report.health import DUPLICATES_ADVICE, DatasetHealth

_MAX_STATES, _MAX_COUNTS, _REASON_CHARS = 5, 12, 400


def health_lines(health: DatasetHealth) -> list[str]:
    lines = [f"Stop reasons: {format_counts(health.stop_reasons)}"] if health.stop_reasons else []
    if idle := sum(health.ran_nothing.values()):
        lines.append(f"{idle:,} of {health.steps:,} steps ran nothing ({format_counts(health.ran_nothing)})")
    if (siblings := health.siblings).identical:
        lines.append(
            f"Identical siblings: {siblings.identical:,} of {siblings.compared:,} {'sampled ' * siblings.is_sample}"
            f"rollouts have the very same replies as another from their state. {DUPLICATES_ADVICE}"
        )
    if health.counts_unchecked:
        lines.append("An earlier release counted unchecked restores in these values. Run the job again to fix them.")
    for move in health.moved_to_gvisor:
        lines.append(
            f"Moved to gVisor: {move.task_name}, which started over after {move.discarded_rollouts:,} rollouts. "
            f"It {_shortened(move.reason)}"
        )
    for cause, missing in health.without_value.items():
        lines.append(f"No value for {missing.count:,} of {health.states:,} states ({cause}):")
        for state in missing.states[:_MAX_STATES]:
            lines.append(f"  {state['task_name']}, step {state['step']}: {_shortened(state['reason'])}")
        if missing.count > _MAX_STATES:
            lines.append(f"  and {missing.count - _MAX_STATES:,} more; see `no_value_reason` in `values`.")
        lines.append(f"  Remedy: {missing.remedy}")
    return [printable(line) for line in lines]


def _shortened(reason: str) -> str:
    reason = " ".join(reason.split())
    return reason if len(reason) <= _REASON_CHARS else f"{reason[:_REASON_CHARS]} ..."


def format_counts(counts: Mapping[str, int]) -> str:
    """Format counts as "name count, name count", the largest first."""
    ranked = sorted(counts.items(), key=lambda pair: -pair[1])
    shown = [f"{name} {count:,}" for name, count in ranked[:_MAX_COUNTS]]
    return ", ".join(shown + ["..."] * (len(ranked) > _MAX_COUNTS))
