"""Squashes an image with `podman-hpc migrate`.

That command takes no lock and exits with 0 when it fails, so this module locks it and checks its result.
"""

import json
import struct
from contextlib import suppress
from pathlib import Path

from llenvs_ray.core.errors import BuildError
from llenvs_ray.core.files import script_text
from llenvs_ray.core.locks import async_lease
from llenvs_ray.runtimes import programs
from llenvs_ray.runtimes.deadlines import LONG_SECONDS, in_thread
from llenvs_ray.runtimes.podman.command import ulimit_options
from llenvs_ray.runtimes.podman.hpc import HpcInstallation
from llenvs_ray.runtimes.programs import ENV, which
from llenvs_ray.runtimes.quotas import raise_if_at_a_limit

_SUPERBLOCK = struct.Struct("<4s36xQ")
"""A squashfs file's magic number and length. Both are written last."""


async def migrate(hpc: HpcInstallation, image_id: str, scratch: Path) -> Path:
    """Return the image's squashed file, making it first if there is none."""
    async with async_lease(hpc.squash_dir / ".llenvs-ray.lease"):
        if file := _squashed(hpc.squash_dir, image_id):
            return file
        output = await in_thread(_migrate, hpc, image_id, scratch)
        if file := _squashed(hpc.squash_dir, image_id):
            return file
    raise_if_at_a_limit(output)
    raise BuildError(f"podman-hpc did not migrate image {image_id[:12]} to {hpc.squash_dir}. It said: {output[-600:]}")


def _migrate(hpc: HpcInstallation, image_id: str, scratch: Path) -> str:
    # podman-hpc would mistake the file of an interrupted migration for a finished one.
    for file in (hpc.squash_dir / "overlay/l").glob("*.squash"):
        if not _is_whole(file):
            file.unlink()
    (wrapper := scratch / "podman").write_text(script_text(__package__, "migration_podman.sh"))
    wrapper.chmod(0o755)
    options = ["--network=none", "--cgroup-manager=cgroupfs", *ulimit_options()] + ["--runtime=runc"] * bool(
        which("runc")
    )
    env = ENV | {"PODMANHPC_PODMAN_BIN": str(wrapper), "REAL_PODMAN": hpc.podman_bin, "RUN_OPTIONS": " ".join(options)}

    def run(command: str) -> str:
        argv = [*hpc.podman.program, command, image_id]
        return programs.run(argv, LONG_SECONDS, env=env).stderr.strip()

    def forget_if_broken() -> None:
        """Remove a record that has no squashed file. Other nodes would see it, and so not fetch the image."""
        if _record(hpc.squash_dir, image_id) and not _squashed(hpc.squash_dir, image_id):
            run("rmsqi")

    forget_if_broken()
    output = run("migrate")
    forget_if_broken()
    return output


def _record(folder: Path, image_id: str) -> dict[str, str] | None:
    with suppress(FileNotFoundError):
        records = json.loads((folder / "overlay-images/images.json").read_bytes())
        return next((record for record in records if record["id"] == image_id), None)
    return None


def _squashed(folder: Path, image_id: str) -> Path | None:
    with suppress(FileNotFoundError):
        if record := _record(folder, image_id):
            link = (folder / "overlay" / record["layer"] / "link").read_text().strip()
            return file if _is_whole(file := folder / "overlay/l" / f"{link}.squash") else None
    return None


def _is_whole(file: Path) -> bool:
    with file.open("rb") as content:
        mark, length = _SUPERBLOCK.unpack(content.read(_SUPERBLOCK.size).ljust(_SUPERBLOCK.size))
    return bool(mark == b"hsqs" and length <= file.stat().st_size)
