"""What the node daemon needs from a kind of root filesystem."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.runtimes.rootfs.root import ContainerRoot


class RootFilesystem(Protocol):
    def create(self, name: str, image: Path, inherited: Sequence[str], blobs: BlobStore | None) -> ContainerRoot:
        """Make a writable root at `containers/NAME/root`, from an image's directory and the layers of a snapshot.

        `inherited` names the layers, oldest first, and `blobs` holds them. The daemon removes the root by unmounting
        and deleting it.
        """
