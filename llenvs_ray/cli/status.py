"""Implements `llenvs-ray status`: shows a run's progress and its dataset's health.

It needs no lock, Ray or container.
"""

import json
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from llenvs_ray.cli.health import health_lines
from llenvs_ray.cli.text import building_text, duration, printable
from llenvs_ray.core.errors import JobError
from llenvs_ray.dataset.folder import STATUS, DatasetFolder
from llenvs_ray.jobs.progress import Progress
from llenvs_ray.report.health import health_of

_SILENT_SECONDS = 60
"""A running job that has not updated its status file for this long is reported as silent."""


def status_text(output: Path, as_json: bool) -> str:
    if not (folder := DatasetFolder(output)).has_manifest:
        raise JobError(f"{output} holds no dataset. Name a job's `output`; a job that waits in a queue has none yet.")
    status = folder.read_json(STATUS)
    age, host = time.time() - status.pop("updated", time.time()), status.pop("host", None)
    progress = Progress(**status)
    state: str = progress.state if status else "starting"
    if state == "running" and age > _SILENT_SECONDS:
        state = "silent"
    stored, errors = progress.stored, progress.errors
    # The status file may count rows that the job never got to write, so count the stored rows instead.
    if state == "silent":
        causes = Counter(row["error"] for row in folder.read("rollouts", ["error"], derived=True))
        stored, errors = causes.total(), {cause: count for cause, count in causes.items() if cause}
    seconds_left = progress.seconds_left if state == "running" else None
    health, building = health_of(output), progress.building if state == "running" else []
    if as_json:
        report = {
            "state": state,
            "stored": stored,
            "errors": errors,
            "seconds_left": seconds_left,
            "seconds_since_update": age,
        }
        return json.dumps({**status, "host": host, **report, "building": building, **asdict(health)}, indent=2)
    headlines = {
        "starting": "Starting: no rollout has begun.",
        "running": f"Running on {host}: {progress.running} rollouts on {progress.nodes} nodes.",
        "silent": f"Silent for {duration(age)}: it was killed, or hangs. The same command resumes.",
        "stopped": f"Stopped {duration(age)} ago. The same command resumes.",
        "finished": f"Finished {duration(age)} ago.",
    }
    total = f"about {progress.expected:,}" if progress.expected > progress.known else f"{progress.known:,}"
    share = f"of {total} ({stored / max(progress.expected, 1):.0%})"
    if progress.is_service:
        share = f"stored, {progress.known - progress.stored:,} unfinished" + ", paused" * progress.is_paused
    lines = [headlines[state], f"Rollouts:  {stored:,} {share}"]
    lines += [f"Now {building_text(building)}."] if building else []
    if state == "running":
        lines.append(f"Rate:      {progress.per_second * 60:,.1f} a minute")
    if state == "running" and not progress.is_service:
        lines.append(f"Time left: {'not known yet' if seconds_left is None else f'about {duration(seconds_left)}'}")
    by_cause = ", ".join(f"{cause} {count:,}" for cause, count in Counter(errors).most_common())
    lines.append(f"Errors:    {by_cause or 'none'}")
    lines += [f"Tokens:    {progress.tokens:,}"] if progress.tokens else []
    lines += [f"Set aside: {name} ({reason})" for name, reason in sorted(progress.set_aside.items())]
    return printable("\n".join([*lines, *health_lines(health)]))
