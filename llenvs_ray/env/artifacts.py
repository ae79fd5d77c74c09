"""The files that a task declares as its results: out of the policy's container, into a verifier's or the dataset."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llenvs_ray.core.errors import MachineError
from llenvs_ray.env.transfer import TooLargeError, download, upload
from llenvs_ray.sandbox.sandbox import Sandbox
from llenvs_ray.tasks.steps import TaskStep
from llenvs_ray.tasks.variables import secrets

LEFT_OUT = "LEFT-OUT.txt"


@dataclass(frozen=True)
class Artifact:
    source: str
    destination: str
    copy: Path
    problem: str | None = None


async def collect(sandbox: Sandbox, task_step: TaskStep, folder: Path) -> list[Artifact]:
    """Run the task's collect hooks, whose status does not matter, and then take what exists."""
    for hook in task_step.verifier.collect:
        exec_context = sandbox.prepared.exec_context(hook.user)
        argv = ["bash", "-c", hook.command]
        await sandbox.channel.execute(
            argv, timeout=hook.timeout_sec, user=exec_context.user, cwd=exec_context.cwd, env=exec_context.env
        )
    found = []
    for number, declared in enumerate(task_step.artifacts):
        source, copy, problem = (
            str(PurePosixPath(sandbox.exec_context.cwd, declared.source)),
            folder / str(number),
            None,
        )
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
    """Each goes to the path that it had, in place of what is there. Raises `OSError`."""
    for artifact in artifacts:
        if artifact.problem:
            raise OSError(artifact.problem)
        if artifact.copy.is_dir():
            await verifier.channel.call("script", 'rm -rf -- "$1"; mkdir -p -m 777 -- "$1"', artifact.source)
        await upload(verifier.channel, artifact.copy, artifact.source)


def keep(artifacts: list[Artifact], target: Path) -> None:
    """Copy the regular files, without this machine's secrets."""
    keys = [secret.encode() for secret in secrets()]
    try:
        for artifact in artifacts:
            if artifact.problem:
                target.mkdir(parents=True, exist_ok=True)
                with (target / LEFT_OUT).open("a", errors="replace") as notes:
                    notes.write(f"{artifact.problem}\n")
                continue
            for file in (artifact.copy, *artifact.copy.rglob("*")):
                if file.is_file() and not file.is_symlink():
                    _store(file, target / artifact.destination / file.relative_to(artifact.copy), keys)
    except OSError as error:
        raise MachineError(f"Cannot store an artifact in {target}: {error.strerror}.") from error


def discard(target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)


def _store(file: Path, target: Path, keys: list[bytes]) -> None:
    content = file.read_bytes()
    for key in keys:
        content = content.replace(key, b"[redacted]")
    with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):  # Another artifact has that place.
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
