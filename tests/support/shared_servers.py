"""The fork server and the Ray that the tests of one process share. Each starts on first use."""

import json
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from support import fork_server

_HEAD = str(Path(__file__).with_name("shared_ray.py"))


class SharedServers:
    _stack = None

    @contextmanager
    def available(self):
        with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as self._stack:
            self._folder = Path(folder)
            self._env = dict(os.environ)  # Without the changes of the test that happens to start them.
            yield

    @cached_property
    def forks(self):
        """The fork server, or None outside pytest, as in the benchmarks."""
        return self._stack and self._stack.enter_context(fork_server.started(self._folder / "plain", self._env))

    @cached_property
    def ray(self):
        """A fork server that has imported Ray as well, and the variables for joining that Ray."""
        head = self.forks.popen([_HEAD, self._folder], self._env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._stack.callback(head.communicate)
        return fork_server.ForkServer(self._folder / "forks", self._env), json.loads(head.stdout.readline())
