"""Runs Podman's API service for one session, and starts it again when it dies. Containers outlive the service."""

import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from llenvs_ray.runtimes import syscalls
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS, StalledError, watched
from llenvs_ray.runtimes.podman.command import PodmanCommand
from llenvs_ray.runtimes.programs import ENV

_CLOSING_SECONDS = 5


class PodmanService:
    def __init__(self, podman: PodmanCommand, folder: Path) -> None:
        self._address, self.log = folder / "podman.sock", folder / "podman.log"
        self._command = podman("system", "service", "--time=0", f"unix://{self._address}")
        self._closing, self._lock = False, threading.Lock()
        self._process = self._start()

    def comes_up(self) -> bool:
        deadline = time.monotonic() + SHORT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(self._address)) == 0:
                    return True
            time.sleep(0.01)
        return False

    def supervise(self) -> None:
        while True:
            self._process.wait()
            with self._lock:
                if self._closing:
                    return
                self._address.unlink(missing_ok=True)
                self._process = self._start()
            if not self.comes_up():
                return

    def close(self) -> None:
        with self._lock:
            self._closing = True
        self._process.terminate()
        with suppress(StalledError), watched(self._process, "Podman's service", _CLOSING_SECONDS):
            self._process.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        with self.log.open("wb") as log:
            return subprocess.Popen(
                self._command,
                env=ENV,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=syscalls.die_with_parent,
            )
