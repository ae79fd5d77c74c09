"""Container roots that are whole copies of their image, for where no overlay can be mounted."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.runtimes.overlay import layers
from llenvs_ray.runtimes.overlay.roots import RootRecord, Roots
from llenvs_ray.runtimes.programs import output_of


class CopiedRoots(Roots):
    """Their layers are the same as an overlay's. A start costs a copy, and a save looks at every file."""

    watched = "root"

    def mount(self, name: str, image: Path, inherited: Sequence[str], blobs: BlobStore | None) -> Path:
        (root := Path("containers", name, "root")).parent.mkdir(parents=True)
        output_of(["cp", "-a", "--reflink=auto", str(image), str(root)])
        output_of(["cp", "-a", "--remove-destination", "hosts/etc/hosts", f"{root}/etc/hosts"])
        stack = [
            layers.apply(
                self._cache.hold(name, layer, partial(_fetch, layer, blobs), layers.archive_of(layer, blobs)), root
            )
            for layer in inherited
            if blobs
        ]
        start = self._index(name, {})
        # The first survey is to find a change, and so take a digest.
        unseen = start | {".": start["."]._replace(changed_ns=0)}
        self._roots[name] = RootRecord(image, tuple(inherited), stack[::-1], captured=start, surveyed=unseen)
        return root.absolute()


def _fetch(layer: str, blobs: BlobStore, folder: Path) -> tuple[list[Path], int]:
    files = [Path(shutil.copy(blobs.verified(name), folder)) for name in layer.split("+")]
    return files, sum(file.stat().st_size for file in files)
