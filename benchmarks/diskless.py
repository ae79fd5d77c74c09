"""The main job with its scratch folder on a tmpfs without user xattrs, against the same job on a disk.

Both run as an ordinary user in one QEMU guest with Linux 6.1, whose disks `make test-sites` builds.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from support.guests import booted

from benchmarks import workload
from benchmarks.common import Result, write_task


def measure(folder: Path) -> Iterator[Result]:
    with booted("bookworm") as guest:
        guest.as_root("mount -t tmpfs tmpfs /tmp")
        guest.run("llenvs-ray doctor --help; podman images")  # Neither side pays for the first reads from the disk.
        on_disk, in_memory = (
            float(guest.run(f"LLENVS_RAY_SCRATCH={scratch} python -m {__name__} $(mktemp -d -p /var/tmp)").split()[-1])
            for scratch in ("/var/tmp", "/tmp")
        )
    detail = f"{in_memory:.0f} s, and {on_disk:.0f} s on a disk"
    yield Result("The main job on a tmpfs without xattrs", detail, in_memory / on_disk, 2, higher_is_better=False)


if __name__ == "__main__":
    print(workload.time_engine(write_task(Path(sys.argv[1], "task")), Path(sys.argv[1])))
