"""Runs Python scripts in forks of a process that has imported the engine, since imports are most of a small job's time.

Each script still gets a process and a session of its own. `fork_client.py` asks for one. As a program, this serves
the listening socket whose descriptor is its argument, until its input closes.
"""

import atexit
import gc
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
import warnings
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

CLIENT = [sys.executable, "-I", "-S", str(Path(__file__).with_name("fork_client.py"))]
_IMPORTED_LATE = [
    *("pyarrow.acero", "pyarrow.dataset", "pyarrow.json", "pydantic.v1", "starlette.datastructures"),
    *("httpcore", "anyio._backends._asyncio"),
    *("harbor.agents.factory", "harbor.environments.factory", "harbor.registry.client.factory"),
]
_READ_ON_IMPORT = ["PATH", "HOME", "LLENVS_RAY_TOOLS", "PYTHONPROFILEIMPORTTIME"]
_set_on_import = {}
"""Variables that the imports set, such as those that keep litellm offline."""


class ForkedProcess:
    """Acts as a `Popen`. The streams and the exit status are the client's, and the id and signals are the script's."""

    def __init__(self, address, argv, **options):
        reading, writing = os.pipe()
        with open(reading, "rb") as pid, open(writing, "wb") as theirs:
            command = [*CLIENT, address, str(writing), *argv]
            self._client = subprocess.Popen(command, pass_fds=[writing], **options)
            theirs.close()
            self.pid = int(pid.readline())

    def __getattr__(self, name):
        return getattr(self._client, name)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkServer:
    def __init__(self, address, env):
        self.address, self.env = str(address), env

    def popen(self, argv, env, **options):
        """Starts a new interpreter where a fork would miss a change in `env`."""
        if any(env.get(name) != self.env.get(name) for name in _READ_ON_IMPORT):
            return subprocess.Popen([sys.executable, *argv], env=env, **options)
        return ForkedProcess(self.address, argv, env=env, **options)


@contextmanager
def started(address, env):
    with listening(address) as listener:
        command = [sys.executable, "-P", __file__, str(listener.fileno())]
        options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "start_new_session": True}
        server = subprocess.Popen(command, env=env, **options)
    with server:
        yield ForkServer(address, env)


def listening(address):
    return socket.create_server(str(address), family=socket.AF_UNIX)


def serve(listener):
    """Forks for each client until the input closes, and then ends the process."""
    gc.freeze()  # A collection in a fork would copy every page that holds an object.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if pid := os.fork():
                _report(client, pid)
            _take_over(client)
            _run_and_exit()
        client.close()
    os._exit(0)


def _report(client, pid):
    """Tells the client how the script's process ended, and kills that process if the client goes first."""

    def kill_on_hangup():
        (poll := select.poll()).register(client, select.POLLRDHUP)
        poll.poll()
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_on_hangup).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(ConnectionError):
        client.sendall(b"%d\n" % status)
    os._exit(0)


def _take_over(client):
    from llenvs_ray.runtimes import programs

    os.setsid()
    with client, client.makefile("rb") as request:
        for number, stream in enumerate(socket.recv_fds(client, 1, 3)[1]):
            os.dup2(stream, number)
            os.close(stream)
        sys.argv, folder, env = marshal.load(request)
        client.sendall(b"%d\n" % os.getpid())
    os.chdir(folder)
    for variables in (os.environ, programs.ENV):
        variables.clear()
        variables.update(_set_on_import | env)
    programs.ENV["PATH"] = programs.SEARCH_PATH
    sys.path[:0] = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path and path not in sys.path]


def _run_and_exit():
    """Ends as Python does, except that it frees no objects, which would copy the pages that hold them."""
    status = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException:
        status = 1
        traceback.print_exc()
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def _import_the_engine():
    """Imports every module of the engine, but not Ray, which reads its variables on import."""
    before = set(os.environ)
    for module in pkgutil.walk_packages(import_module("llenvs_ray").__path__, "llenvs_ray."):
        if not module.name.endswith(("__main__", ".ray_start")):
            import_module(module.name)
    for name in _IMPORTED_LATE:
        import_module(name)
    _set_on_import.update({name: value for name, value in os.environ.items() if name not in before})
    assert "ray" not in sys.modules


if __name__ == "__main__":
    sys.modules["fork_server"] = sys.modules["__main__"]  # `shared_ray.py` imports it by this name.
    # The one other thread is that of PyArrow's allocator, which is safe across a fork.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    gc.disable()
    _import_the_engine()
    gc.enable()
    serve(socket.socket(fileno=int(sys.argv[1])))
