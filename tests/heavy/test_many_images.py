"""A job with more images than a node has room for unpacks each of them about once."""

import os
from collections import Counter

import pytest
from support.files import write_files
from support.jobs import JobRun, scripted
from support.tasks import BASE, FEW_FILES, write_task

from llenvs_ray.runtimes.images.sif_files import unpacked_size
from llenvs_ray.runtimes.images.store import ImageStore
from llenvs_ray.runtimes.programs import which
from llenvs_ray.tasks.task import load_task

IMAGES, TASKS, ROOM = 50, 200, 10
# Notes each SIF file that is unpacked.
LOGGER = """#!/bin/sh
[ "$2" = --sandbox ] && echo "$4" >>{log}
exec {real} "$@"
"""


@pytest.mark.user
@pytest.mark.own_ray
def test_200_tasks_on_50_images_with_room_for_10(tmp_path):
    params = {"environment_type": "apptainer-hpc", "image_store": "images"}
    JobRun(tmp_path, small := write_task(tmp_path / "small", dockerfile=FEW_FILES), scripted(), params).run(
        command="prepare"
    )
    store = ImageStore(tmp_path / "images", "sif")
    record = store.find(load_task(small).image.identity)
    for number in range(TASKS):  # Each image is the same file under another id, which no node can know.
        toml, image_id = write_task(tmp_path / f"tasks/t{number}") / "task.toml", f"{number % IMAGES:064x}"
        toml.write_text(toml.read_text().replace(BASE, f"localhost/image-{number % IMAGES}"))
        if number < IMAGES:
            os.link(store.file(record["Id"]), store.file(image_id))
            store.put(record | {"Id": image_id}, load_task(toml.parent).image)
    write_files(tmp_path, {"bin/apptainer": LOGGER.format(log=tmp_path / "log", real=which("apptainer"))})
    (tmp_path / "bin/apptainer").chmod(0o755)
    sections = {"branch": {"rollouts_per_state": 2}, "cluster": {"max_containers": 8}}
    sections["snapshots"] = {"cache_gb": ROOM * unpacked_size(store.file(record["Id"])) / 1e9}
    job = JobRun(tmp_path, tmp_path / "tasks", scripted("touch /a"), params, **sections)
    job.run(env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}, prefix=["env"])
    assert [row["value"] for row in job.table("values")] == [1] * 2 * TASKS
    unpacked = Counter((tmp_path / "log").read_text().splitlines())
    assert len(unpacked) == IMAGES and max(unpacked.values()) <= 2, unpacked
