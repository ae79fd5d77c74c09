"""Artifacts: the files that a task declares as its results.

They are downloaded from the policy's container, and then uploaded to a separate verifier container or stored in the
dataset.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llenvs_ray.core.errors import MachineError
from llenvs_ray.env.transfer import TooLargeError, download, upload
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.steps import TaskStep
from llenvs_ray.tasks.variables import secrets

_LEFT_OUT_FILE = "LEFT-OUT.txt"


@dataclass(frozen=True)
class Artifact:
    source: str
    """The path in the container."""
    destination: str
    """The path under the rollout's folder of artifacts."""
    copy: Path
    """The downloaded file or directory on the host."""
    problem: str | None = None
    """Why the download failed, if it did."""


async def collect(sandbox: Sandbox, task_step: TaskStep, folder: Path) -> list[Artifact]:
    """Run the task's collect hooks, ignoring their exit status, and download the artifacts that exist to `folder`."""
    for hook in task_step.verifier.collect:
        exec_context = sandbox.prepared.exec_context(hook.user)
        argv = ["bash", "-c", hook.command]
        await sandbox.channel.execute(
            argv, timeout=hook.timeout_sec, user=exec_context.user, cwd=exec_context.cwd, env=exec_context.env
        )
    found = []
    for number, declared in enumerate(task_step.artifacts):
        source = str(PurePosixPath(sandbox.exec_context.cwd, declared.source))
        copy, problem = folder / str(number), None
        try:
            await download(sandbox.channel, source, copy, declared.exclude)
        except FileNotFoundError:
            continue
        except OSError as error:
            problem = str(error) if isinstance(error, TooLargeError) else f"{source} cannot be copied: {error}"
        if copy.is_file() and not problem and (await sandbox.channel.call("script", "[[ -x $1 ]]", source))[0] == 0:
            copy.chmod(0o755)
        found.append(Artifact(source, declared.destination or source.lstrip("/"), copy, problem))
    return found


async def hand_over(artifacts: list[Artifact], verifier: Sandbox) -> None:
    """Upload each artifact to its original path in `verifier`, replacing what is there. Raises `OSError`."""
    for artifact in artifacts:
        if artifact.problem:
            raise OSError(artifact.problem)
        if artifact.copy.is_dir():
            await verifier.channel.call("script", 'rm -rf -- "$1"; mkdir -p -m 777 -- "$1"', artifact.source)
        await upload(verifier.channel, artifact.copy, artifact.source)


def keep(artifacts: list[Artifact], target: Path) -> None:
    """Store the artifacts' regular files under `target`, with the host's secrets redacted."""
    secret_values = [secret.encode() for secret in secrets()]
    try:
        for artifact in artifacts:
            if artifact.problem:
                target.mkdir(parents=True, exist_ok=True)
                with (target / _LEFT_OUT_FILE).open("a", errors="replace") as notes:
                    notes.write(f"{artifact.problem}\n")
                continue
            for file in (artifact.copy, *artifact.copy.rglob("*")):
                if file.is_file() and not file.is_symlink():
                    _store(file, target / artifact.destination / file.relative_to(artifact.copy), secret_values)
    except OSError as error:
        raise MachineError(f"Cannot store an artifact in {target}: {error.strerror}.") from error


def discard(target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)


def _store(file: Path, target: Path, secret_values: list[bytes]) -> None:
    content = file.read_bytes()
    for key in secret_values:
        content = content.replace(key, b"[redacted]")
    with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):  # Another artifact is in the way.
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
