"""Builds and imports trajectories in ATIF, Harbor's trajectory format."""

import json

from llenvs_ray import DatasetReader
from support.commands import command
from support.files import write_files
from support.tasks import write_task


def document(*steps, agent="other", **fields):
    numbered = [{"step_id": n, **step} for n, step in enumerate(steps, 1)]
    return json.dumps({"agent": {"name": agent, "version": "1"}, "steps": numbered, **fields})


def asked(text="Do the task.", **fields):
    return {"source": "user", "message": text, **fields}


def acted(name="bash", message="", told="ok", **arguments):
    calls = [{"tool_call_id": "c", "function_name": name, "arguments": arguments}] if name else None
    return {"source": "agent", "message": message, "tool_calls": calls, "observation": {"results": [{"content": told}]}}


def imported(folder, files, expect=0):
    write_files(folder / "in", files)
    said = command(
        "import", folder / "in", "--output", folder / "first", "--tasks", write_task(folder / "t"), expect=expect
    )
    return said, DatasetReader(folder / "first") if expect < 2 else None
