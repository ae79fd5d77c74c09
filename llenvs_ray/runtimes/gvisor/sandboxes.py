"""The `runsc` processes of a session. This runs in the keeper, which is root in Podman's user namespace."""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.runtimes import oci, slirp
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS, seconds_for
from llenvs_ray.runtimes.fifos import far_ends
from llenvs_ray.runtimes.overlay import archives, syscalls
from llenvs_ray.runtimes.overlay.cache import Cache
from llenvs_ray.runtimes.overlay.roots import HOSTNAME
from llenvs_ray.runtimes.programs import ENV
from llenvs_ray.runtimes.sessions import SOCKETS

# runsc of 2024 takes a network namespace for the host's if it has a file that new kernels put in every one.
_HIDE_CORE_SETTINGS = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc/sys/net/core && exec "$@"', "sh")


def runsc(session: str, name: str, *arguments: str) -> list[str]:
    """`name` has no use but in a path, so its end will do. That keeps the path of the sandbox's socket short."""
    return ["runsc", f"--root={SOCKETS / session}/runsc/{name[-8:]}", "--ignore-cgroups", *arguments]


def end_sandboxes(session: str, name: str = "") -> None:
    """Every process of a sandbox has the folder of its state among its arguments."""
    mark = os.fsencode(f"={SOCKETS / session}/runsc/{name[-8:]}")
    for pid in filter(str.isdigit, os.listdir("/proc")) if (SOCKETS / session / "runsc").exists() else ():
        with suppress(OSError):
            argv = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            if any(argument.startswith((b"--root" + mark, b"--api-socket" + mark)) for argument in argv):
                os.kill(int(pid), signal.SIGKILL)


@dataclass
class _Running:
    flags: list[str]
    pids: list[int] = field(default_factory=list)
    """The sandbox's and its file server's. The keeper adopts both, so neither id is used again before it is reaped."""
    helpers: list[subprocess.Popen[bytes]] = field(default_factory=list)


class Sandboxes:
    """Each public method is a request. A sandbox's id is the end of its name."""

    def __init__(self, session: str, cache: Cache) -> None:
        self._session, self._cache = session, cache
        self._running: dict[str, _Running] = {}

    def start(
        self, name: str, spec: dict[str, Any], network: bool, streams: str, memory: str | None, blobs: BlobStore | None
    ) -> None:
        """The root is mounted, and `streams` is a folder with the FIFOs 0, 1 and 2."""
        syscalls.adopt_orphans()
        home = self._home(name)
        # Changes stay inside the sandbox, so that a checkpoint holds them, and are backed by a file, to spare memory.
        flags = [f"--network={'sandbox' if network else 'none'}", f"--overlay2=root:dir={home}"]
        self._running[name] = running = _Running(flags)
        self._state(name).mkdir(parents=True)
        _replace(home / "root/etc/hostname", f"{HOSTNAME}\n")
        if network:
            _replace(home / "root/etc/resolv.conf", f"nameserver {slirp.RESOLVER}\n")
            # Its socket is only there to name it for a sweep.
            running.helpers.append(slirp.connect(home / "net", f"--api-socket={self._state(name)}/net"))
        (home / "config.json").write_text(json.dumps(spec))
        action, seconds = ["run"], SHORT_SECONDS
        if memory and blobs:
            dump = self._cache.hold(name, memory, partial(archives.unpack_folder, memory, blobs), blobs.folder / memory)
            action = ["restore", f"--image-path={dump}"]
            seconds = seconds_for(_bytes_in(dump))
        within = ("nsenter", f"--net={home}/net", *_HIDE_CORE_SETTINGS) if network else ()
        with ExitStack() as stack:
            ends = far_ends(streams, stack)
            self._call(name, *action, "--detach", f"--bundle={home}", within=within, seconds=seconds, **ends)
        state = json.loads(next(self._state(name).glob("*.state")).read_bytes())
        running.pids = [state["sandbox"]["pid"], state["goferPid"]]

    def execute(self, name: str, argv: list[str], streams: str, capabilities: Sequence[str]) -> None:
        """`capabilities`, if there are any, replace the sandbox's."""
        options = ["--user=0:0", "--cwd=/", *(f"--cap=CAP_{capability}" for capability in capabilities)]
        command = runsc(self._session, name, "exec", *options, name[-8:], *argv)
        with ExitStack() as stack:
            self._running[name].helpers.append(subprocess.Popen(command, env=ENV, **far_ends(streams, stack)))

    def checkpoint(self, name: str, blobs: BlobStore) -> str:
        dump = self._home(name) / "dump" / "root"
        try:
            options = ("--leave-running", "--compression=none", f"--image-path={dump}")
            self._call(name, "checkpoint", *options, progress=partial(_bytes_in, dump))
            return archives.pack_folder(dump, {}, blobs)
        finally:
            shutil.rmtree(dump.parent, ignore_errors=True)

    def status(self, name: str) -> str:
        if not (running := self._running.get(name)):
            return "lost"
        sandbox, files = (os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) for pid in running.pids)
        if any(ending and ending.si_code != os.CLD_EXITED for ending in (sandbox, files)):
            return "lost"
        return "exited" if sandbox else "running"

    def stop(self, name: str) -> None:
        if not (running := self._running.pop(name, None)):
            return
        if not running.pids:
            end_sandboxes(self._session, name)
        for pid in running.pids:
            os.kill(pid, signal.SIGKILL)
        for helper in running.helpers:
            helper.kill()
            helper.wait()
        for pid in running.pids:
            os.waitpid(pid, 0)
        shutil.rmtree(self._state(name), ignore_errors=True)

    def _home(self, name: str) -> Path:
        return SOCKETS / self._session / "scratch" / "containers" / name

    def _state(self, name: str) -> Path:
        return SOCKETS / self._session / "runsc" / name[-8:]

    def _call(self, name: str, action: str, *options: str, within: tuple[str, ...] = (), **streams: Any) -> None:
        program = [*within, *runsc(self._session, name, *self._running[name].flags)]
        oci.call(program, action, [*options, name[-8:]], self._state(name), **streams)


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _replace(file: Path, text: str) -> None:
    """The image may have a symbolic link there, which must not be followed from outside."""
    file.unlink(missing_ok=True)
    file.write_text(text)
    file.chmod(0o644)
