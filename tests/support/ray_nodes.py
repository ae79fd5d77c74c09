"""A cluster of `llenvs-ray node` processes on loopback."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from support.paths import CLI
from support.waiting import wait_for


class Nodes:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.override = f"cluster.folder={folder}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.processes)):
            self.stop(name)

    def add(self, name, *options, env=None):
        """Starts a node and waits until its Ray is up. The first node is the head."""
        options += () if self.processes else ("--head",)
        command = [CLI, "node", self.folder, f"--name={name}", "--ip=127.0.0.1", "--cpus=1", *options]
        self.processes[name] = subprocess.Popen(command, env=os.environ | (env or {}))
        logs = f"llenvs-ray-{self.processes[name].pid}-*/log"

        def has_started():
            assert self.processes[name].poll() is None, f"node {name} ended"
            return any("Ray runtime started" in log.read_text() for log in Path("/tmp").glob(logs))

        wait_for(has_started)

    def stop(self, name):
        self.processes[name].terminate()
        self.processes.pop(name).wait(60)

    def crash(self, name):
        """Kills the node's Ray processes, so that the head gets no notice."""
        for process in psutil.Process(self.processes[name].pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.name().startswith(("raylet", "ray::")):
                    process.send_signal(signal.SIGKILL)
        self.processes.pop(name).wait(60)
