"""Opening and closing the Podman runtime, and clearing up after sessions that were killed."""

import fcntl
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes.base import CACHE_BYTES
from llenvs_ray.runtimes.podman.command import ENV, podman, which
from llenvs_ray.runtimes.podman.runtime import PodmanRuntime
from llenvs_ray.runtimes.sessions import LABEL, SOCKETS, is_abandoned, new_session

_SCRATCH_SUFFIX = ".scratch"


@contextmanager
def open_podman(cache_bytes: int = CACHE_BYTES) -> Iterator[PodmanRuntime]:
    remove_abandoned()
    session = new_session()
    sockets, scratch = SOCKETS / session, _scratch_parent() / (session + _SCRATCH_SUFFIX)
    try:
        scratch.mkdir(0o700, parents=True)
    except OSError as error:
        raise MachineError(
            f"Cannot create a scratch folder in {scratch.parent}: {error.strerror}. "
            "Set LLENVS_RAY_SCRATCH to a folder on a local disk."
        ) from None
    sockets.mkdir(0o700)
    (sockets / "scratch").symlink_to(scratch)
    with (
        (sockets / "keeper.log").open("w+", errors="replace") as log,
        # Its own session keeps Ctrl-C away from it. Leaving this block closes its input and waits for it to clear up.
        subprocess.Popen(
            _keeper("keep", session, str(scratch), str(os.geteuid()), str(cache_bytes)),
            env=ENV,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as keeper,
        ExitStack() as closing,
    ):
        closing.callback(_close, keeper, session)
        assert keeper.stdout is not None
        if not (greeting := keeper.stdout.readline()):
            keeper.wait()
            log.seek(0)
            raise MachineError(f"Podman does not start: {log.read().strip()[-600:]}\nRun `llenvs-ray doctor`.")
        yield PodmanRuntime(session, why_no_layers=json.loads(greeting))


def remove_abandoned() -> list[str]:
    """Remove every session of this user and node whose process is gone, and return their names."""
    if not which("podman"):
        raise MachineError("Podman is not installed. Run `make setup`, or install it with your package manager.")
    listing = podman("ps", "--all", f"--filter=label={LABEL}", f'--format={{{{index .Labels "{LABEL}"}}}}')
    listed = subprocess.run(listing, env=ENV, capture_output=True, text=True)
    if listed.returncode:
        raise MachineError(f"Podman does not work for this user: {listed.stderr.strip()[-600:]}")
    names = set(listed.stdout.split())
    for path in [*SOCKETS.glob("llenvs-ray-*"), *_scratch_parent().glob(f"llenvs-ray-*{_SCRATCH_SUFFIX}")]:
        with suppress(FileNotFoundError):
            if path.lstat().st_uid == os.geteuid():
                names.add(path.name.removesuffix(_SCRATCH_SUFFIX))
    abandoned = sorted(filter(is_abandoned, names))
    for session in abandoned:
        _remove(session)
    return abandoned


def _close(keeper: subprocess.Popen[bytes], session: str) -> None:
    assert keeper.stdin is not None
    keeper.stdin.close()
    keeper.wait()
    if (SOCKETS / session).exists():  # The keeper was killed.
        _remove(session)


def _remove(session: str) -> None:
    link = SOCKETS / session / "scratch"
    scratch = link.resolve() if link.exists() else _scratch_parent() / (session + _SCRATCH_SUFFIX)
    ours = ""
    with ExitStack() as held, suppress(FileNotFoundError):
        if scratch.name == session + _SCRATCH_SUFFIX and scratch.lstat().st_uid == os.geteuid():
            # A keeper that outlived its engine holds this lock until it has cleared up.
            held.callback(os.close, descriptor := os.open(scratch, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            ours = str(scratch)
    subprocess.run(_keeper("remove", session, ours), env=ENV, stdin=subprocess.DEVNULL, start_new_session=True)


def _keeper(*arguments: str) -> list[str]:
    command = [sys.executable, "-P", "-m", "llenvs_ray.runtimes.podman.keeper", *arguments]
    return podman("unshare", *command) if os.geteuid() else command


def _scratch_parent() -> Path:
    """Layers can be large, and /tmp is often held in memory."""
    return Path(os.environ.get("LLENVS_RAY_SCRATCH") or os.environ.get("TMPDIR") or "/var/tmp").resolve()
