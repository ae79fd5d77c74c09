"""One container's root filesystem: the digest of its files, and its changes as layers.

Both are read from outside the container, which keeps running.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.listing_summary import summarize_listing
from llenvs_ray.runtimes.base import FilesDigest
from llenvs_ray.runtimes.rootfs import contents, copy_up, layers
from llenvs_ray.runtimes.rootfs.changes import WHITEOUT, UpperIndex, compare, index, merged

CONTAINERS, HOSTS_LAYER = Path("containers"), Path("hosts")
"""Two folders in the daemon's working directory: one with a folder for each container, and one with /etc/hosts."""
HOSTNAME = "sandbox"
"""Every container has this host name, so that a copy or a replay cannot tell itself from the original."""
MAX_LAYERS = 128
"""A container's layers are merged into one when there are this many, because the kernel stacks 500 at most."""

_MOST_WASTE, _SMALL_BYTES = 3, 64 * 2**20
"""Layers are also merged once they are three times the size of the files that are still visible, unless small."""
_TAR_HEADER_BYTES = 2048
_CLOCK_TICK_NS = 10_000_000


def write_hosts_layer() -> None:
    """Put /etc/hosts in a layer, so that snapshots include edits to it. Podman's own is a mount, which they miss."""
    (etc := HOSTS_LAYER / "etc").mkdir(parents=True)
    (etc / "hosts").write_text(f"127.0.0.1\tlocalhost\n::1\tlocalhost\n127.0.1.1\t{HOSTNAME}\n")
    etc.chmod(0o755)
    (etc / "hosts").chmod(0o644)


class ContainerRoot:
    def __init__(
        self,
        path: Path,
        upper: Path,
        xattr_prefix: str,
        image: Path,
        stored: tuple[str, ...],
        stack: list[layers.UnpackedLayer],
    ) -> None:
        """`upper` is the folder in which every change shows: an overlay's upper directory, or else `path` itself.

        `stored` names the layers that the root starts from, oldest first. `stack` holds them unpacked, newest first.
        """
        self.path, self._upper, self._xattr_prefix = path, upper, xattr_prefix
        self._image, self._stack = image, stack
        # The layers that give the files as of the last capture.
        self._stored, self._stored_bytes = stored, sum(layer.size for layer in stack)
        self._merge_at_bytes = _SMALL_BYTES
        # The upper directory as of the last capture, and as of the last digest.
        self._captured: UpperIndex = {}
        self._digested: UpperIndex = {}
        # A digest for each path that this container wrote, and for each path that differs from the image.
        self._written: dict[str, str] = {}
        self._present: dict[str, str] = {}
        self._digest, self._sketch, self._generation = "", "", 0

    def mark_as_captured(self) -> None:
        """Leave what the upper directory holds out of the next layer, because the inherited layers have it."""
        self._captured = index(self._upper, self._xattr_prefix)

    def mark_whole_copy_as_captured(self) -> None:
        """Like `mark_as_captured`, for a root that is its own upper directory. Its image's files are not digested."""
        self._captured = start = self._index({})
        # The altered time makes the first call of `digest` see a change, and so compute a digest.
        self._digested = start | {".": start["."]._replace(changed_ns=0)}

    def copy_up_open_files(self, paths: Iterable[str]) -> None:
        """Move the inherited files among `paths` into the upper directory. Call this before anything runs."""
        copy_up.copy_up_open_files(self.path, self._stack, paths)
        self.mark_as_captured()

    def remove_added_link(self, path: str) -> None:
        """Remove the link at `path` if Podman added it to a new copy, and restore the time of its directory."""
        if path not in self._captured and path in index(self._upper, self._xattr_prefix):
            (self.path / path).unlink()
            parent = os.path.dirname(path)
            before = next(layer.root / parent for layer in self._stack if parent in layer.file_digests).stat()
            os.utime(self.path / parent, ns=(before.st_atime_ns, before.st_mtime_ns))

    def digest(self, pid: int | None, listing: bool = False) -> FilesDigest:
        """Digest the files. `pid` is the container's first process, or None if no process can be writing.

        A write through a shared memory map need not touch a file's times. So the files that the container's processes
        have mapped count as changed at the next call.
        """
        if (now := self._index(self._digested)) is not self._digested:
            # CRIU works in /tmp, so that counts as written whether or not there was a dump.
            written = compare(self._digested, now, self.path).written | {"./tmp"}
            self._written |= {path: contents.file_digest(f"{self.path}/{path}") for path in written}
            inherited: dict[str, str] = {}
            for layer in reversed(self._stack):
                inherited |= layer.file_digests
            self._digest, self._present = contents.tree_digest(str(self.path), inherited | self._written)
            self._sketch = summarize_listing(self._present)
            self._generation += 1
        mapped = [path for path in (_mapped_files(pid) if pid else ()) if now.get(path, WHITEOUT) != WHITEOUT]
        marked = {path: now[path]._replace(changed_ns=self._generation) for path in mapped}
        self._digested = now | marked if marked else now
        stamp = str(self._generation)
        return FilesDigest(f"overlay:{self._digest}", stamp, self._sketch, self._present if listing else None)

    def capture(self, blobs: BlobStore) -> tuple[str, ...]:
        """Store what changed between the last capture and the last digest, and return all the root's layers."""
        if self._digested is not self._captured and self._digested != self._captured:
            if is_merged := self._should_merge():
                changes = merged(self._present, self._digested, self.path, (HOSTS_LAYER, self._image))
            else:
                changes = compare(self._captured, self._digested, self.path)
            if changes.written:
                layer = layers.pack(self.path, changes, self._present, blobs)
                if is_merged:
                    self._stored, self._stored_bytes = (), 0
                self._stored += (layer,)
                self._stored_bytes += layers.archive_of(layer, blobs).stat().st_size
            self._captured = self._digested
        return self._stored

    def _index(self, known: UpperIndex) -> UpperIndex:
        """Index the upper directory. If nothing has changed, return `known` itself, which callers can test cheaply."""
        if (now := index(self._upper, self._xattr_prefix)) == known:
            return known
        # File times move in ticks. A later write within the newest file's tick would look like no change.
        newest = max(entry.changed_ns for entry in now.values())
        time.sleep(min(max(newest + _CLOCK_TICK_NS - time.time_ns(), 0), _CLOCK_TICK_NS) / 1e9)
        return now

    def _should_merge(self) -> bool:
        # Measuring takes a look at every file, so it is only done once the layers have outgrown the last measurement.
        if self._stored_bytes > self._merge_at_bytes:
            visible = 0
            for path in self._present:
                with suppress(OSError):  # A running process can remove the file.
                    visible += os.lstat(f"{self.path}/{path}").st_blocks * 512 + _TAR_HEADER_BYTES
            self._merge_at_bytes = max(_MOST_WASTE * visible, _SMALL_BYTES)
        return self._stored_bytes > self._merge_at_bytes or len(self._stored) >= MAX_LAYERS


def _mapped_files(pid: int) -> set[str]:
    """Return the files that the container's processes can write through memory."""
    paths = set()
    for maps in Path(f"/proc/{pid}/root/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            rows = [line.split(maxsplit=5) for line in maps.read_bytes().splitlines()]
            paths |= {"." + os.fsdecode(row[5]) for row in rows if len(row) == 6 and row[1].endswith(b"s")}
    return paths
