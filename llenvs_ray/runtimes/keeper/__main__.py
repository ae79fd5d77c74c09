"""The keeper's process: `keep SESSION`, or `remove SESSION` for one whose keeper was killed."""

import fcntl
import json
import os
import shutil
import signal
import socketserver
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import LlenvsError, MachineError
from llenvs_ray.runtimes import deadlines
from llenvs_ray.runtimes.keeper import namespace, sweep
from llenvs_ray.runtimes.keeper.requests import Keeper
from llenvs_ray.runtimes.keeper.service import Service
from llenvs_ray.runtimes.keeper.settings import Settings
from llenvs_ray.runtimes.overlay.cache import Cache
from llenvs_ray.runtimes.overlay.copies import CopiedRoots
from llenvs_ray.runtimes.overlay.roots import Roots, write_hosts
from llenvs_ray.runtimes.sessions import SOCKETS


def keep(session: str, settings: Settings, scratch: Path) -> None:
    sockets = SOCKETS / session
    fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_EX)
    os.chdir(scratch)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with ExitStack() as closing:
        closing.callback(sweep.remove_session, session, settings.podman, scratch)
        if service := settings.podman and Service(settings.podman, sockets):
            closing.callback(service.close)
        cache = Cache(settings.cache_bytes)
        roots, why_no_layers = _roots(settings, cache, scratch)
        closing.callback((keeper := Keeper(session, settings, roots, cache)).close)
        closing.callback(deadlines.hurry)
        closing.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        _serve(keeper, sockets / "keeper.sock")
        if service:
            if not service.comes_up():
                sys.exit(service.log.read_text(errors="replace").strip() or "Podman's service does not come up.")
            threading.Thread(target=service.supervise, daemon=True).start()
        with suppress(BrokenPipeError):
            os.write(1, json.dumps(why_no_layers).encode() + b"\n")
        sys.stdin.read()


def _roots(settings: Settings, cache: Cache, scratch: Path) -> tuple[Roots, str | None]:
    """And why there can be no layers."""
    write_hosts()
    roots, why_not = Roots(settings.rootless, cache), None
    try:
        roots.check()
    except OSError as error:
        why_not = f"an overlay cannot be mounted in {scratch.parent} ({error.strerror})"
    if settings.rootfs_mode == "sandbox" or (why_not and settings.rootfs_mode == "auto"):
        roots, why_not = CopiedRoots(settings.rootless, cache), None
    return roots, why_not if shutil.which("tar") else "tar is not installed"


def _serve(keeper: Keeper, address: Path) -> None:
    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            if not (request := self.rfile.readline().strip()):  # A caller asks whether the keeper still runs.
                self.wfile.write(b"{}")
                return
            method, arguments = json.loads(request)
            if blobs := arguments.get("blobs"):
                arguments["blobs"] = BlobStore(Path(blobs["folder"]), blobs["quota"])
            reply: dict[str, Any]
            try:
                reply = {"result": getattr(keeper, method)(**arguments)}
            except (LlenvsError, OSError) as error:
                reply = {"error": str(error), "stops": isinstance(error, MachineError)}
            self.wfile.write(json.dumps(reply).encode())

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True
        request_queue_size = 1024

        def handle_error(self, request: object, client_address: object) -> None:
            if not isinstance(sys.exception(), ConnectionError):  # A caller may die before its answer.
                super().handle_error(request, client_address)  # type: ignore[arg-type]

    for work in (Server(str(address), Handler).serve_forever, keeper.tidy):
        threading.Thread(target=work, daemon=True).start()


if __name__ == "__main__":
    action, session, scratch = sys.argv[1:]
    settings = Settings.read(session)
    if not settings.podman:
        namespace.enter()
    if action == "keep":
        keep(session, settings, Path(scratch))
    else:
        sweep.remove_session(session, settings.podman, Path(scratch) if scratch else None)
