"""The keeper: one process per session, which owns its API service, its mounts and its scratch folder.

It runs in Podman's user namespace, where an ordinary user can mount overlays and read every container's files. It
removes the whole session when its standard input closes, so that happens after `kill -9` of the engine too.
"""

import fcntl
import json
import os
import queue
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from llenvs_ray.core.blobs import Blobs
from llenvs_ray.core.errors import LlenvsError, RuntimeCallError
from llenvs_ray.runtimes.gvisor.sandboxes import Sandboxes
from llenvs_ray.runtimes.overlay import archives, syscalls
from llenvs_ray.runtimes.overlay.cache import Cache
from llenvs_ray.runtimes.overlay.roots import Roots
from llenvs_ray.runtimes.podman import checkpoints, links, sweep
from llenvs_ray.runtimes.podman.command import ENV, podman
from llenvs_ray.runtimes.sessions import SOCKETS


class Keeper:
    """Each public method but `tidy` is a request, with JSON arguments and a JSON result."""

    def __init__(self, session: str, roots: Roots, cache: Cache) -> None:
        self._session, self._roots, self._cache = session, roots, cache
        self._sandboxes = Sandboxes(session, cache)
        self._removed: queue.SimpleQueue[str] = queue.SimpleQueue()

    def mount(self, name: str, image: str, layers: list[str], blobs: Blobs | None, loopback: bool) -> str:
        """Mount a container's root. With `loopback`, a network namespace is beside it, as `net`."""
        root = self._roots.mount(name, self._cache.hold(name, image, partial(_bind_image, image)), layers, blobs)
        if loopback:
            syscalls.make_loopback_namespace(root.with_name("net"))
        return str(root)

    def survey(self, name: str, pid: int | None) -> tuple[str, str]:
        return self._roots.survey(name, _mapped_files(pid) if pid else ())

    def capture(self, name: str, blobs: Blobs, pid: int | None) -> tuple[tuple[str, str], tuple[str, ...]]:
        return self.survey(name, pid), self._roots.capture(name, blobs)

    def store_checkpoint(self, name: str, bundle: str, identity: list[str], blobs: Blobs) -> str:
        return checkpoints.store(Path(bundle), Path("containers", name), identity, blobs)

    def place_checkpoint(self, name: str, memory: str, bundle: str, identity: list[str], blobs: Blobs) -> None:
        dump = self._cache.hold(name, memory, partial(archives.unpack_folder, memory, blobs))
        checkpoints.place(dump, Path(bundle), identity)

    def gvisor(self, action: str, **arguments: object) -> object:
        return getattr(self._sandboxes, action)(**arguments)

    def connect(self, pids: dict[str, int]) -> None:
        links.connect(pids)

    def copy(self, name: str, folder: str, paths: list[str]) -> str:
        """Copy `paths` of `folder` to a new one, which lasts until `name` is released. A missing one is a directory."""
        (target := Path("containers", name, "binds").absolute()).mkdir(parents=True)
        for path in paths:
            if not Path(folder, path).exists():
                (target / path).mkdir(parents=True, exist_ok=True)
            elif subprocess.run(["cp", "-a", "--parents", "--", path, target], cwd=folder).returncode:
                raise RuntimeCallError(f"Cannot copy {folder}/{path} to the scratch folder.")
        return str(target)

    def release(self, name: str) -> None:
        self._removed.put(name)

    def reap(self, prefix: str) -> None:
        sweep.remove_containers(self._session, prefix)
        for name in self._roots.names():
            if name.startswith(prefix):
                self._sandboxes.stop(name)
                self.release(name)

    def tidy(self) -> None:
        """Delete what removed containers left, in batches and behind the work."""
        while True:
            names = {self._removed.get()}
            time.sleep(0.5)
            while not self._removed.empty():
                names.add(self._removed.get())
            sweep.end_monitors(names.__contains__)
            for name in names:
                self._roots.release(name)
            self._cache.release(names)


def _bind_image(image: str, folder: Path) -> tuple[Path, int]:
    """Hold the image through a mount of our own, so that Podman's store keeps no count of ours after a crash."""
    mounted = subprocess.run(podman("image", "mount", image), env=ENV, capture_output=True, text=True)
    if mounted.returncode:
        raise RuntimeCallError(f"Podman cannot mount image {image[:12]}: {mounted.stderr.strip()}")
    try:
        syscalls.bind(Path(mounted.stdout.strip()), folder)
        return folder, 0
    finally:
        subprocess.run(podman("image", "unmount", image), env=ENV, capture_output=True)


def _mapped_files(pid: int) -> set[str]:
    """The files that the container's processes can write through memory."""
    paths = set()
    for maps in Path(f"/proc/{pid}/root/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            rows = [line.split(maxsplit=5) for line in maps.read_bytes().splitlines()]
            paths |= {"." + os.fsdecode(row[5]) for row in rows if len(row) == 6 and row[1].endswith(b"s")}
    return paths


def _serve(keeper: Keeper, address: Path) -> None:
    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            method, arguments = json.loads(self.rfile.readline())
            if blobs := arguments.get("blobs"):
                arguments["blobs"] = Blobs(Path(blobs["folder"]), blobs["quota"])
            reply: dict[str, Any]
            try:
                reply = {"result": getattr(keeper, method)(**arguments)}
            except (LlenvsError, OSError) as error:
                reply = {"error": str(error)}
            self.wfile.write(json.dumps(reply).encode())

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True
        request_queue_size = 1024

        def handle_error(self, request: object, client_address: object) -> None:
            if not isinstance(sys.exception(), ConnectionError):  # A caller may die before its answer.
                super().handle_error(request, client_address)  # type: ignore[arg-type]

    for work in (Server(str(address), Handler).serve_forever, keeper.tidy):
        threading.Thread(target=work, daemon=True).start()


def _await_service(service: subprocess.Popen[bytes], address: Path, log: Path) -> None:
    while service.poll() is None:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(address)) == 0:
                return
        time.sleep(0.01)
    sys.exit(log.read_text(errors="replace").strip())


def keep(session: str, scratch: Path, rootless: bool, cache: Cache) -> None:
    sockets = SOCKETS / session
    fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_EX)
    os.chdir(scratch)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with (sockets / "podman.log").open("wb") as log:
        command = podman("system", "service", "--time=0", f"unix://{sockets}/podman.sock")
        service = subprocess.Popen(
            command, env=ENV, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=syscalls.die_with_parent
        )
    try:
        roots, why_no_layers = Roots(rootless, cache), None
        try:
            roots.check()
        except OSError as error:
            why_no_layers = f"an overlay cannot be mounted in {scratch.parent} ({error.strerror})"
        if not shutil.which("tar"):
            why_no_layers = "tar is not installed"
        _serve(Keeper(session, roots, cache), sockets / "keeper.sock")
        _await_service(service, sockets / "podman.sock", sockets / "podman.log")
        with suppress(BrokenPipeError):
            os.write(1, json.dumps(why_no_layers).encode() + b"\n")
        sys.stdin.read()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        service.terminate()
        service.wait()
        sweep.remove_session(session, scratch)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["keep", session, scratch, user, cache_bytes]:
            keep(session, Path(scratch), user != "0", Cache(int(cache_bytes)))
        case ["remove", session, scratch]:
            sweep.remove_session(session, Path(scratch) if scratch else None)
