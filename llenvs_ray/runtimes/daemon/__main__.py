"""The daemon's process. It takes `serve SESSION SCRATCH`, or `remove SESSION SCRATCH` to clean up after a crash."""

import fcntl
import json
import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from llenvs_ray.runtimes import deadlines
from llenvs_ray.runtimes.daemon import sweep, user_namespace
from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon
from llenvs_ray.runtimes.daemon.podman_service import PodmanService
from llenvs_ray.runtimes.daemon.server import SOCKET_NAME, serve_in_background
from llenvs_ray.runtimes.daemon.settings import DaemonSettings
from llenvs_ray.runtimes.rootfs.cache import DirectoryCache
from llenvs_ray.runtimes.rootfs.choice import choose_rootfs
from llenvs_ray.runtimes.sessions import SOCKETS


def serve(session: str, settings: DaemonSettings, scratch: Path) -> None:
    """Answer requests until standard input closes. One line on standard output tells the engine that they can begin."""
    sockets = SOCKETS / session
    daemon: NodeDaemon | None = None

    def on_lost(name: str) -> None:
        if daemon:
            daemon.stop(name)

    fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_EX)
    os.chdir(scratch)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with ExitStack() as closing:
        closing.callback(sweep.remove_session, session, settings.podman, scratch)
        if service := settings.podman and PodmanService(settings.podman, sockets):
            closing.callback(service.close)
        cache = DirectoryCache(settings.cache_bytes)
        rootfs, why_no_layers = choose_rootfs(settings, cache, on_lost)
        closing.callback((daemon := NodeDaemon(session, settings, rootfs, cache)).close)
        closing.callback(deadlines.hurry)
        closing.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        serve_in_background(daemon, sockets / SOCKET_NAME)
        threading.Thread(target=daemon.delete_released_forever, daemon=True).start()
        if service:
            if not service.comes_up():
                sys.exit(service.log.read_text(errors="replace").strip() or "Podman's service does not come up.")
            threading.Thread(target=service.supervise, daemon=True).start()
        with suppress(BrokenPipeError):
            os.write(1, json.dumps(why_no_layers).encode() + b"\n")
        sys.stdin.read()


if __name__ == "__main__":
    action, session, scratch = sys.argv[1:]
    settings = DaemonSettings.read(session)
    if not settings.podman:
        user_namespace.enter(one_user=settings.one_user)
    if action == "serve":
        serve(session, settings, Path(scratch))
    else:
        sweep.remove_session(session, settings.podman, Path(scratch) if scratch else None)
