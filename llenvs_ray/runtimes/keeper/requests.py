"""What the engine can ask of the keeper."""

import queue
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.apptainer.launches import Launches
from llenvs_ray.runtimes.apptainer.sif import build_sif
from llenvs_ray.runtimes.deadlines import LONG_SECONDS, StalledError
from llenvs_ray.runtimes.gvisor.sandboxes import Sandboxes
from llenvs_ray.runtimes.isolation.service import IsolationService
from llenvs_ray.runtimes.isolation.settings import Confinement
from llenvs_ray.runtimes.keeper import sweep, usage
from llenvs_ray.runtimes.keeper.lower import image_folder, load_if_missing
from llenvs_ray.runtimes.keeper.settings import Settings
from llenvs_ray.runtimes.overlay import syscalls
from llenvs_ray.runtimes.overlay.cache import Cache
from llenvs_ray.runtimes.overlay.roots import DigestedRoot, Roots
from llenvs_ray.runtimes.podman import links
from llenvs_ray.runtimes.programs import run
from llenvs_ray.runtimes.runc import command
from llenvs_ray.runtimes.runc.processes import Containers


class Keeper:
    """Each public method but `tidy` and `close` is a request, with JSON arguments and a JSON result."""

    def __init__(self, session: str, settings: Settings, roots: Roots, cache: Cache) -> None:
        self._session, self._settings, self._roots, self._cache = session, settings, roots, cache
        self._sandboxes, self._launches = Sandboxes(session, cache), Launches()
        self._containers = Containers(session, roots, cache)
        self._isolation = IsolationService(session)
        self._removed: queue.SimpleQueue[str] = queue.SimpleQueue()

    def mount(self, name: str, image: str, layers: list[str], blobs: BlobStore | None, loopback: bool) -> str:
        """Mount a container's root. With `loopback`, a network namespace is beside it, as `net`."""
        root = self._roots.mount(name, self._image(name, image), layers, blobs)
        if loopback:
            syscalls.make_loopback_namespace(root.with_name("net"))
        return str(root)

    def load(self, image: str) -> None:
        """For a container that runs on Podman's own image, and on no root of ours."""

        def fill(_: Path) -> tuple[None, int]:
            load_if_missing(self._settings, image)
            return None, 0

        self._cache.hold("", f"loaded {image}", fill)

    def make_sif(self, image: str, target: str) -> None:
        build_sif(self._image("", image), Path(target))

    def digest_files(self, name: str, pid: int | None, listing: bool = False) -> DigestedRoot:
        return self._roots.digest_files(name, pid, listing)

    def capture(self, name: str, blobs: BlobStore, pid: int | None) -> tuple[DigestedRoot, tuple[str, ...]]:
        return self.digest_files(name, pid), self._roots.capture(name, blobs)

    def disk_usage(self) -> dict[str, tuple[int, int]]:
        return usage.disk_usage(Path("containers"))

    def take_back(self, name: str, path: str) -> None:
        self._roots.take_back(name, path)

    def runc(self, action: str, **arguments: object) -> object:
        return getattr(self._containers, action)(**arguments)

    def gvisor(self, action: str, **arguments: object) -> object:
        return getattr(self._sandboxes, action)(**arguments)

    def apptainer(self, action: str, **arguments: object) -> object:
        return getattr(self._launches, action)(**arguments)

    def isolate(self, name: str, spec_file: str) -> tuple[str, Confinement]:
        return self._isolation.prepare(name, spec_file)

    def connect(self, pids: dict[str, int]) -> None:
        links.connect(pids)

    def copy(self, name: str, folder: str, paths: list[str]) -> str:
        """Copy `paths` of `folder` to a new one, which lasts until `name` is released. A missing one is a directory."""
        (target := Path("containers", name, "binds").absolute()).mkdir(parents=True)
        for path in paths:
            if not Path(folder, path).exists():
                (target / path).mkdir(parents=True, exist_ok=True)
            elif run(["cp", "-a", "--parents", "--", path, str(target)], LONG_SECONDS, cwd=folder).returncode:
                raise RuntimeCallError(f"Cannot copy {folder}/{path} to the scratch folder.")
        return str(target)

    def release(self, name: str) -> None:
        self._containers.stop(name)
        self._removed.put(name)

    def reap(self, prefix: str) -> None:
        if self._settings.podman:
            with suppress(StalledError):  # They are removed with the session.
                sweep.remove_containers(self._settings.podman, self._session, prefix)
        for name in self._roots.names():
            if name.startswith(prefix):
                self._sandboxes.stop(name)
                self._launches.stop(name)
                self.release(name)

    def tidy(self) -> None:
        """Delete what removed containers left, in batches and behind the work."""
        while True:
            names = {self._removed.get()}
            time.sleep(0.5)
            while not self._removed.empty():
                names.add(self._removed.get())
            if of_podman := {name for name in names if not command.delete(self._session, name)}:
                sweep.end_monitors(of_podman.__contains__)
            for name in names:
                self._roots.release(name)
            self._cache.release(names)

    def close(self) -> None:
        self._containers.close()
        self._isolation.close()

    def _image(self, holder: str, image: str) -> Path:
        return self._cache.hold(holder, image, partial(image_folder, self._settings, image))
