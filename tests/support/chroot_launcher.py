"""The smallest launcher that works, in one file. It confines nothing: a container is processes under `chroot`."""

import subprocess
from contextlib import ExitStack

from llenvs_ray.runtimes.base import Capture, HostHandle
from llenvs_ray.runtimes.daemon.node_daemon import RootSpec
from llenvs_ray.runtimes.daemon.supervisor import Launched, Supervisor
from llenvs_ray.runtimes.fifos import open_process_ends
from llenvs_ray.runtimes.launchers.base import Launcher
from llenvs_ray.runtimes.launchers.container import DaemonContainer
from llenvs_ray.runtimes.programs import ENV


class ChrootLauncher(Launcher):
    def check(self, daemon):
        pass

    def why_no_layers(self):
        return None

    def why_no_memory(self):
        return "chroot takes no dumps"

    async def start(self, daemon, spec, origin):
        capture, blobs = origin or (Capture(()), None)
        container, root = DaemonContainer(daemon, spec.image), RootSpec(spec.image.id, capture.layers, blobs)
        await container.launch(ChrootSupervisor, spec.command, root, is_copy=bool(origin))
        return container


class ChrootSupervisor(Supervisor):
    processes = ()

    def start(self):
        self._spawn(self.options)
        return Launched(HostHandle(self.name, self.processes[0].pid), None, ())

    def execute(self, argv, streams):
        with ExitStack() as stack:
            self._spawn(argv, **open_process_ends(streams, stack))

    def status(self):
        return "running" if self.processes[0].poll() is None else "exited"

    def capture(self, blobs, memory, idle):
        return self.daemon.capture_files(self.name, blobs, None)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def _spawn(self, argv, **streams):
        self.processes += (subprocess.Popen(["chroot", self.folder / "root", *argv], env=ENV, **streams),)
