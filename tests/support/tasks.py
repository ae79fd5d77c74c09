"""Writes Harbor tasks for tests to play."""

from support.files import write_files

BASE = "localhost/llenvs-ray-base"
PASS = "echo 1 >/logs/verifier/reward.txt"
# A mirror's package lists can be older than apt likes.
APT = """RUN echo 'Acquire::Check-Valid-Until "false"; Acquire::Check-Date "false";' >/etc/apt/apt.conf.d/99dates"""


FEW_FILES = "RUN rm -rf /usr/share /usr/lib/python3* /usr/lib/*/perl* /usr/lib/*/gconv /var/lib/dpkg /etc/ssl"
"""A Dockerfile line for tasks on gVisor, where comparing files walks the whole image and is slow."""


def write_task(folder, test=PASS, *, dockerfile=None, solution=None, environment="", toml="", files=None):
    """A task with no network, on the base image or on `dockerfile`'s additions to it."""
    image = "" if dockerfile is not None else f'docker_image = "{BASE}"'
    content = {
        "task.toml": f'{toml}\n[environment]\nnetwork_mode = "no-network"\n{image}\n{environment}\n',
        "instruction.md": "Do the task.\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
    }
    if dockerfile is not None:
        content["environment/Dockerfile"] = f"FROM {BASE}\n{dockerfile}\n"
    if solution is not None:
        content["solution/solve.sh"] = f"#!/bin/bash\n{solution}\n"
    return write_files(folder, content | (files or {}))


def passes_if(condition):
    return f"if {condition}; then reward=1; else reward=0; fi\necho $reward >/logs/verifier/reward.txt"


SEPARATE = '[verifier]\nenvironment_mode = "separate"\n'
JUDGE = {"tests/Dockerfile": f"FROM {BASE}\nCOPY test.sh /tests/\nRUN chmod +x /tests/test.sh; touch /is-judge\n"}


def stepped(folder, top="", first="", second="", files=None):
    """Writes a task of the two steps `a` and `b`. Their rewards are the numbers in /app/a and /app/b."""
    toml = f'{top}\n[[steps]]\nname = "a"\n{first}\n[[steps]]\nname = "b"\n{second}\n'
    content = {
        "tests/shared.sh": "score() { cat /app/$1 >/logs/verifier/reward.txt || echo 0 >/logs/verifier/reward.txt; }"
    }
    for name in "ab":
        content[f"steps/{name}/instruction.md"] = f"Write {name}."
        content[f"steps/{name}/tests/test.sh"] = f"#!/bin/bash\n. /tests/shared.sh; score {name}\n"
        content[f"steps/{name}/solution/solve.sh"] = f"#!/bin/bash\necho 1 >/app/{name}\n"
    return write_task(folder, toml=toml, environment='workdir = "/app"', files=content | (files or {}))


def write_mixed_tasks(folder):
    """A plain task, a task that needs a GPU, and a compose task."""
    write_task(folder / "plain", toml='[metadata]\ndifficulty = "easy"\n[agent]\ntimeout_sec = 60')
    write_task(folder / "gpu", environment="gpus = 1", toml='[metadata]\ndifficulty = "hard"')
    write_task(folder / "pair", files={"environment/docker-compose.yaml": "services: {db: {image: db}}"})
    return folder
