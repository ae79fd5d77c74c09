"""Puts the base image into the image store that its argument names, as a SIF file."""

import sys
import tempfile
from pathlib import Path

from support.jobs import JobRun, scripted
from support.tasks import write_task

with tempfile.TemporaryDirectory() as name:
    params = {"environment_type": "apptainer-hpc", "image_store": sys.argv[1]}
    JobRun(Path(name), write_task(Path(name, "t")), scripted(), params).run(command="prepare")
