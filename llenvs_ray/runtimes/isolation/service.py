"""The node daemon's part: it starts the helpers' server for the first grading, and reads containers' specs."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

from llenvs_ray.core.errors import MachineError
from llenvs_ray.runtimes.isolation import kernel
from llenvs_ray.runtimes.isolation.seccomp import compile_filter
from llenvs_ray.runtimes.isolation.settings import Confinement
from llenvs_ray.runtimes.programs import ENV
from llenvs_ray.runtimes.sessions import SOCKETS

SOCKET = "grading.sock"


class IsolationService:
    def __init__(self, session: str) -> None:
        self._address = SOCKETS / session / SOCKET
        self._server: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def prepare(self, name: str, spec_file: str) -> tuple[str, Confinement]:
        """Return an empty folder that is removed with the container `name`, and the confinement in its OCI spec."""
        with self._lock:
            if not self._server or self._server.poll() is not None:
                self.close()
                self._server = self._start()
        folder = Path("containers", name, "grading").absolute()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        spec = json.loads(Path(spec_file).read_bytes())
        process, seccomp = spec["process"], spec.get("linux", {}).get("seccomp")
        return str(folder), Confinement(
            env=dict(pair.partition("=")[::2] for pair in process["env"]),
            rlimits={limit["type"]: (limit["soft"], limit["hard"]) for limit in process.get("rlimits") or ()},
            seccomp=compile_filter(json.dumps(seccomp)).hex() if seccomp else "",
            apparmor=process.get("apparmorProfile", ""),
            no_new_privileges=process.get("noNewPrivileges", False),
        )

    def close(self) -> None:
        if server := self._server:
            self._server = None
            server.kill()
            server.communicate()

    def _start(self) -> subprocess.Popen[bytes]:
        """The server ends when its standard input closes, and so does not outlive a daemon that is killed."""
        self._address.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._address))
            listener.listen(1024)
            try:
                return subprocess.Popen(
                    [sys.executable, "-P", "-m", __package__, str(listener.fileno()), str(self._address)],
                    env=ENV,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    preexec_fn=_protect_interpreter,
                )
            except subprocess.SubprocessError:
                raise MachineError("The tests cannot be isolated, as this user cannot make bind mounts.") from None


def _protect_interpreter() -> None:
    """Put the Python interpreter on a read-only mount.

    A container's `bash` can be a script that names `/proc/self/exe`, and so get a handle on the helper's interpreter.
    On a read-only mount, the file cannot be changed through that handle.
    """
    interpreter = os.path.realpath(sys.executable)
    kernel.unshare_mounts()
    kernel.bind(interpreter, interpreter)
    kernel.make_read_only(interpreter)
