"""Gives a container its own user-mode network stack, as Podman does.

The container can then reach the outside, but neither other containers nor the host's loopback.
"""

import os
import subprocess
from pathlib import Path

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS, watched
from llenvs_ray.runtimes.programs import ENV

RESOLVER = "10.0.2.3"


def connect(namespace: Path, *options: str) -> subprocess.Popen[bytes]:
    """Start slirp4netns for a network namespace. It runs until it is killed, or until the node daemon ends."""
    ready_reader, ready_writer = os.pipe()
    command = [
        "slirp4netns",
        "--configure",
        "--disable-host-loopback",
        f"--ready-fd={ready_writer}",
        "--exit-fd=0",
        *options,
    ]
    # That option unmounts all that slirp4netns sees, including the host's side of shared mounts.
    if "--enable-sandbox" in options:
        command = ["unshare", "--mount", *command]
    command += ["--netns-type=path", str(namespace), "tap0"]
    quiet = subprocess.DEVNULL
    with open(ready_reader, "rb") as ready:
        with open(ready_writer, "wb"):
            slirp = subprocess.Popen(
                command,
                env=ENV,
                stdin=subprocess.PIPE,
                stdout=quiet,
                stderr=quiet,
                pass_fds=[ready_writer],
                process_group=0,
            )
        with watched(slirp, "slirp4netns", SHORT_SECONDS):
            is_ready = ready.read(1)
        if not is_ready:
            slirp.kill()
            slirp.communicate()
            raise RuntimeCallError("slirp4netns did not start, so the container can have no network")
    return slirp
