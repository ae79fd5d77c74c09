"""Starts and stops a session's node daemon, and cleans up after sessions that were killed."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from llenvs_ray.core.errors import MachineError, RuntimeCallError
from llenvs_ray.runtimes.daemon import sweep
from llenvs_ray.runtimes.daemon.client import DaemonClient
from llenvs_ray.runtimes.daemon.settings import DaemonSettings
from llenvs_ray.runtimes.daemon.user_namespace import known_restriction, lacks_subordinate_ids, why_no_subordinate_ids
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS, STALL_SECONDS, StalledError, watched
from llenvs_ray.runtimes.podman.command import PodmanCommand
from llenvs_ray.runtimes.programs import ENV, output_of, run
from llenvs_ray.runtimes.scratch import scratch_parent
from llenvs_ray.runtimes.sessions import LABEL, SOCKETS, is_abandoned, new_session

_SCRATCH_SUFFIX = ".scratch"
_LOCK_PAUSE = 0.05


@contextmanager
def open_session(settings: DaemonSettings) -> Iterator[DaemonClient]:
    """Start a node daemon, and yield a client for it. On exit, the daemon removes all that the session made."""
    if os.geteuid() and settings.podman and (why := why_no_subordinate_ids(from_files_only=False)):
        raise MachineError(f"Podman cannot run without root here: {why}. Or use `environment_type: apptainer-hpc`.")
    remove_abandoned(settings.podman)
    session, settings = new_session(), replace(settings, rootless=bool(os.geteuid()))
    sockets, scratch = SOCKETS / session, scratch_parent() / (session + _SCRATCH_SUFFIX)
    try:
        scratch.mkdir(0o700, parents=True)
        sockets.mkdir(0o700)
        settings.write(session)
        (sockets / sweep.SUPERVISORS_FILE).touch()
        (sockets / "scratch").symlink_to(scratch)
    except OSError as error:
        raise MachineError(
            f"Cannot create a scratch folder in {Path(error.filename or sockets).parent}: {error.strerror}. "
            "Set LLENVS_RAY_SCRATCH to a folder on a local disk."
        ) from None
    with (
        (sockets / "daemon.log").open("w+", errors="replace") as log,
        # A process session of its own keeps Ctrl-C away from the daemon.
        subprocess.Popen(
            _daemon_command(settings.podman, "serve", session, str(scratch)),
            env=ENV,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as daemon,
        ExitStack() as closing,
    ):
        closing.callback(_close, daemon, session, settings.podman)
        assert daemon.stdout is not None
        try:
            with watched(daemon, "Its node daemon", 2 * SHORT_SECONDS):
                if not (greeting := daemon.stdout.readline()):
                    daemon.wait()
        except StalledError as error:
            raise MachineError(f"The runtime does not start. {error} Run `llenvs-ray doctor`.") from None
        if not greeting:
            log.seek(0)
            advice = (settings.rootless and known_restriction()) or "Run `llenvs-ray doctor`."
            raise MachineError(f"The runtime does not start: {log.read().strip()[-600:]}\n{advice}")
        yield DaemonClient(session, settings, json.loads(greeting))


def remove_abandoned(podman: PodmanCommand | None) -> list[str]:
    """Remove every session of this user and node whose process is gone, and return their names.

    With `podman`, this also finds sessions whose folders are gone but whose containers remain.
    """
    names = set()
    if podman:
        listing = podman("ps", "--all", f"--filter=label={LABEL}", f'--format={{{{index .Labels "{LABEL}"}}}}')
        try:
            names = set(output_of(listing, 2 * SHORT_SECONDS).split())
        except RuntimeCallError as error:
            raise MachineError(f"Podman does not work for this user: {error} {known_restriction()}".strip()) from None
    for path in [*SOCKETS.glob("llenvs-ray-*"), *scratch_parent().glob(f"llenvs-ray-*{_SCRATCH_SUFFIX}")]:
        with suppress(FileNotFoundError):
            if path.lstat().st_uid == os.geteuid():
                names.add(path.name.removesuffix(_SCRATCH_SUFFIX))
    abandoned = sorted(filter(is_abandoned, names))
    for session in abandoned:
        _remove(session, podman)
    return abandoned


def _close(daemon: subprocess.Popen[bytes], session: str, podman: PodmanCommand | None) -> None:
    assert daemon.stdin is not None
    daemon.stdin.close()
    daemon.send_signal(signal.SIGCONT)
    with suppress(StalledError), watched(daemon, "The node daemon", 4 * SHORT_SECONDS):  # `_remove` then takes over.
        daemon.wait()
    if (SOCKETS / session).exists():  # The daemon was killed before it could clean up.
        _remove(session, podman)


def _remove(session: str, podman: PodmanCommand | None) -> None:
    """Remove a session. If its daemon takes long to clean up, leave the session, so that no run waits forever."""
    # This runs outside the daemon's user namespace, because a new one cannot reach the processes of the old one.
    for kind in sweep.supervisor_types(session):
        kind.kill_leftovers(session)
    link = SOCKETS / session / "scratch"
    scratch = link.resolve() if link.exists() else scratch_parent() / (session + _SCRATCH_SUFFIX)
    own_scratch = ""
    with ExitStack() as held, suppress(FileNotFoundError):
        if scratch.name == session + _SCRATCH_SUFFIX and scratch.lstat().st_uid == os.geteuid():
            # A daemon that outlived its engine holds this lock until it has cleaned up.
            held.callback(os.close, descriptor := os.open(scratch, os.O_RDONLY))
            if not _lock(descriptor):
                return
            own_scratch = str(scratch)
    with suppress(OSError, StalledError):  # Another process is removing it too, or the next one will.
        try:
            podman = DaemonSettings.read(session).podman
        except (FileNotFoundError, ValueError):
            (SOCKETS / session).mkdir(0o700, exist_ok=True)
            DaemonSettings(podman, one_user=not podman and lacks_subordinate_ids()).write(session)
        run(_daemon_command(podman, "remove", session, own_scratch), 10 * SHORT_SECONDS)


def _lock(descriptor: int) -> bool:
    for _ in range(int(STALL_SECONDS / 2 / _LOCK_PAUSE)):
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(_LOCK_PAUSE)
    return False


def _daemon_command(podman: PodmanCommand | None, *arguments: str) -> list[str]:
    command = [sys.executable, "-P", "-m", "llenvs_ray.runtimes.daemon", *arguments]
    return podman("unshare", *command) if podman and os.geteuid() else command
