"""Makes and unpacks SIF files. This runs in the daemon, as root of its namespace, so files keep their owners."""

import json
import os
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llenvs_ray.core.files import script_text
from llenvs_ray.runtimes.deadlines import LONG_SECONDS
from llenvs_ray.runtimes.images import owners
from llenvs_ray.runtimes.linux.one_user import ignore_other_users
from llenvs_ray.runtimes.programs import ENV, checked, output_of, run

if TYPE_CHECKING:
    from llenvs_ray.runtimes.daemon.node_daemon import NodeDaemon

CPUS = "/sys/devices/system/cpu"
"""The only part of the host's /sys that a container gets."""


@cache
def apptainer_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", output_of(["apptainer", "version"]))[:3]))


def private_folders() -> dict[str, str]:
    """Return variables that keep Apptainer's cache in the scratch folder, and out of a home that all nodes share."""
    (folder := Path("apptainer").absolute()).mkdir(exist_ok=True)
    return {"APPTAINER_TMPDIR": str(folder), "APPTAINER_CACHEDIR": str(folder), "APPTAINER_MESSAGELEVEL": "-1"}


def convert_image(daemon: "NodeDaemon", image_id: str, target: Path) -> None:
    """Write one of Podman's images as a SIF file. This is a request to a daemon that has Podman."""
    _build_sif(daemon.image_folder("", image_id), target)


def pull_image(daemon: "NodeDaemon", address: str, target: Path) -> tuple[dict[str, Any], str | None]:
    """Pull an image from a registry into a SIF file. This is a daemon request.

    Return its OCI configuration, and a file that has lost its owner on the way, if one that matters has.
    """
    if not daemon.settings.one_user:
        _build_sif(address, target)
        return _read_config(target), None
    with tempfile.TemporaryDirectory(dir=".") as cache:
        variables = private_folders() | {"APPTAINER_CACHEDIR": os.path.abspath(cache)}
        output_of(["apptainer", "build", *_compression(), str(target), address], **variables)
        return _read_config(target), owners.first_of_another_user(owners.files_in_layers(Path(cache)))


def _build_sif(source: Path | str, target: Path) -> None:
    """`source` is a directory, or the address of an image in a registry."""
    origin = source.absolute() if isinstance(source, Path) else source
    build = ["apptainer", "build", "--disable-cache", *_compression(), str(target), str(origin)]
    output_of(["bash", "-c", script_text(__package__, "as_root.sh"), "bash", *build], **private_folders())


def _compression() -> list[str]:
    """The default, gzip, is far slower."""
    return ["--mksquashfs-args=-comp lz4"] if apptainer_version() >= (1, 4) else []


def _read_config(sif: Path) -> dict[str, Any]:
    """Return the OCI configuration, which Apptainer keeps in a SIF file that it made from an OCI image."""
    for number in re.findall(r"^(\d+) .*JSON", output_of(["apptainer", "sif", "list", str(sif)]), re.MULTILINE):
        if "oci-config.json" in output_of(["apptainer", "sif", "info", number, str(sif)]):
            return dict(json.loads(output_of(["apptainer", "sif", "dump", number, str(sif)])))
    return {}


def unpack_sif(sif: Path, folder: Path, *, one_user: bool) -> tuple[Path, int]:
    """Unpack a SIF file, because mounting it would need FUSE. Return its root directory and its rough size."""
    root = folder / "root"
    command = ["apptainer", "build", "--sandbox", str(root.absolute()), str(sif)]
    checked(
        run(command, LONG_SECONDS, env=ENV | private_folders(), preexec_fn=ignore_other_users if one_user else None)
    )
    if not (root / "sys").is_symlink():
        output_of(["rm", "-rf", f"{root}/sys"])
        (root / CPUS[1:]).mkdir(0o755, parents=True)
    return root, unpacked_size(sif)


def unpacked_size(sif: Path) -> int:
    """An estimate, from the usual rate of compression."""
    return 3 * sif.stat().st_size
