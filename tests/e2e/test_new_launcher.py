"""A launcher that the package has never heard of takes one file and one line in the registry."""

import os
from pathlib import Path

import pytest
from support.chroot_launcher import ChrootLauncher

from llenvs_ray.core.blobs import BlobStore
from llenvs_ray.core.params import EnvParams
from llenvs_ray.runtimes.base import ContainerSpec
from llenvs_ray.runtimes.images.podman import PodmanImages
from llenvs_ray.runtimes.local import LocalRuntimeType
from llenvs_ray.runtimes.podman.command import BASE_IMAGE
from llenvs_ray.runtimes.programs import ENV
from llenvs_ray.runtimes.registry import RUNTIMES, open_runtime
from llenvs_ray.tasks.images import ImageSource

pytestmark = pytest.mark.portable


async def first_output(container, script):
    pipe = await container.attach(["sh", "-c", f"{script} 2>&1; read -r _"])
    try:
        return (await pipe.read())[1]
    finally:
        pipe.close()


async def test_a_registered_launcher_gets_images_snapshots_and_clean_up(tmp_path, monkeypatch):
    monkeypatch.setitem(RUNTIMES, "chroot", LocalRuntimeType(PodmanImages, ChrootLauncher()))
    paths = [str(Path(__file__).parents[1]), *filter(None, [ENV.get("PYTHONPATH")])]
    monkeypatch.setitem(ENV, "PYTHONPATH", os.pathsep.join(paths))  # The daemon imports the launcher's file.
    blobs = BlobStore(tmp_path)
    with open_runtime(EnvParams(environment_type="chroot")) as runtime:
        assert (runtime.why_no_layers, runtime.why_no_memory) == (None, "chroot takes no dumps")
        spec = ContainerSpec(await runtime.image(ImageSource.named(BASE_IMAGE, 60)), ("sleep", "999"))
        original = await runtime.start(spec)
        assert await first_output(original, "echo kept >/f; echo done") == b"done\n"
        copy = await runtime.start(spec, (await original.capture(blobs, memory=False, idle=True), blobs))
        assert await first_output(copy, "cat /f") == b"kept\n"
        assert (await copy.digest_files(idle=True)).digest == (await original.digest_files(idle=True)).digest
        await original.remove()
        assert [await original.status(), await copy.status()] == ["lost", "running"]
    assert not runtime.short_folder.exists() and not os.path.exists(f"/proc/{copy.host_handle.pid}")
