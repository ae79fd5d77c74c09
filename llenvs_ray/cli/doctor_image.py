"""Builds the image that `doctor` tries containers on, from the host's own programs, so that it needs no network."""

import re
import shutil
import tempfile
from pathlib import Path

from llenvs_ray.core.errors import BuildError
from llenvs_ray.runtimes.base import Image, Runtime
from llenvs_ray.runtimes.programs import run, which
from llenvs_ray.tasks.images import ImageSource

_PROGRAMS = (
    *("bash", "sh", "env", "cat", "head", "tail", "tar", "mkdir", "chmod", "chown", "rm"),
    *("find", "sha256sum", "timeout", "sleep"),
)
"""What the engine runs in a container in order to start, probe and copy it."""
_SYSTEM_PATH = "/usr/bin:/bin"
_BUILD_SECONDS = 300
_FILES = {
    "Dockerfile": "FROM scratch\nCOPY root /\nENV PATH=/bin\n",
    "root/etc/passwd": "root:x:0:0::/:/bin/bash\n",
    "root/etc/group": "root:x:0:\n",
}


async def host_image(runtime: Runtime) -> Image:
    """Return the image, which is only built again when the host's programs change. Raises `BuildError`."""
    if not which("podman"):
        raise BuildError("it takes Podman to build an image to try it on, so give `doctor` a job that is prepared")
    with tempfile.TemporaryDirectory(prefix="llenvs-ray.doctor.") as folder:
        try:
            _write_context(Path(folder))
        except OSError as error:
            raise BuildError(f"an image of this host's programs cannot be made: {error}") from None
        return await runtime.image(ImageSource.built(Path(folder), _BUILD_SECONDS))


def _write_context(context: Path) -> None:
    programs = {f"/bin/{name}": path for name in _PROGRAMS if (path := shutil.which(name, path=_SYSTEM_PATH))}
    # Without the user's LD_LIBRARY_PATH, ldd names the libraries that the loader will also look for in the container.
    listing = run(["ldd", *programs.values()], env={"PATH": _SYSTEM_PATH}).stdout
    libraries = {path: path for path in re.findall(r"(/\S+) \(0x", listing)}
    for path, source in (programs | libraries).items():
        (target := context / f"root{path}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    for path, text in _FILES.items():
        (context / path).parent.mkdir(exist_ok=True)
        (context / path).write_text(text)
    (context / "root/tmp").mkdir()
    for entry in context.rglob("*"):  # The image must not depend on the user's umask.
        entry.chmod(0o755)
