"""Moving a CRIU dump from one container's bundle to the store, and from there into a new container's bundle.

Podman's own export and import cannot start a container on a root that we mounted. Its plain restore can, and it reads
the dump from the bundle, so all copies share one unpacked dump through links.
"""

import json
import shutil
from pathlib import Path

from llenvs_ray.core.blobs import Blobs
from llenvs_ray.runtimes.overlay import archives

_DUMP = ("checkpoint", "devshm-checkpoint.tar")
_SPEC = "config.json"


def store(bundle: Path, home: Path, identity: list[str], blobs: Blobs) -> str:
    """`identity` lists the strings in the OCI spec that are particular to the dumped container."""
    root = home / "dump" / "root"
    root.mkdir(parents=True)
    try:
        shutil.copy(bundle / _SPEC, root)
        for name in _DUMP:
            if (bundle / name).exists():
                shutil.move(bundle / name, root)
        return archives.pack_folder(root, {"identity": identity}, blobs)
    finally:
        shutil.rmtree(root.parent)


def place(dump: Path, bundle: Path, identity: list[str]) -> None:
    spec = json.dumps(json.loads((dump / _SPEC).read_bytes()))
    for old, new in zip(json.loads(dump.with_name("header.json").read_bytes())["identity"], identity, strict=True):
        spec = spec.replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])
    (bundle / _SPEC).write_text(spec)
    for name in _DUMP:
        if (dump / name).exists():
            (bundle / name).symlink_to(dump / name)


def unlink(bundle: Path) -> None:
    """Once a copy runs. Its own dumps would otherwise be written through the links, over the one that it shares."""
    for name in _DUMP:
        (bundle / name).unlink(missing_ok=True)
