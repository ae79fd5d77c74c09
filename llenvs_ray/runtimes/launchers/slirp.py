"""A user-mode network stack apiece, as under Podman: siblings cannot reach each other, nor the host's loopback."""

import os
import subprocess
from pathlib import Path

from llenvs_ray.core.errors import RuntimeCallError
from llenvs_ray.runtimes.deadlines import SHORT_SECONDS, watched
from llenvs_ray.runtimes.programs import ENV

RESOLVER = "10.0.2.3"


def connect(namespace: Path, *options: str) -> subprocess.Popen[bytes]:
    """It ends with the keeper, or when it is killed."""
    ready, told = os.pipe()
    command = ["slirp4netns", "--configure", "--disable-host-loopback", f"--ready-fd={told}", "--exit-fd=0", *options]
    if "--enable-sandbox" in options:  # It unmounts all that it sees, and of shared mounts the host's copies too.
        command = ["unshare", "--mount", *command]
    command += ["--netns-type=path", str(namespace), "tap0"]
    quiet = subprocess.DEVNULL
    with open(ready, "rb") as news:
        with open(told, "wb"):
            slirp = subprocess.Popen(
                command, env=ENV, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, pass_fds=[told], process_group=0
            )
        with watched(slirp, "slirp4netns", SHORT_SECONDS):
            is_ready = news.read(1)
        if not is_ready:
            slirp.kill()
            slirp.communicate()
            raise RuntimeCallError("slirp4netns did not start, so the container can have no network")
    return slirp
